"""Runs optimizer steps, loads and saves.

Each is a barrier: it waits for all the earlier requests of its run, and holds up all the later ones.
"""

import dataclasses
import time
from typing import Any

from sqlmodel import Session, col, update

from tx.checkpoints.peft_files import encrypted, peft_files
from tx.checkpoints.state_file import STATE_FILE, encode_state
from tx.error import TxError
from tx.tinker.engine.context import EngineContext
from tx.tinker.engine.live_states import LiveStates
from tx.tinker.store.checkpoints import IDLE_SAMPLER_SECONDS, named
from tx.tinker.store.queue import Work
from tx.tinker.store.tables import Checkpoint, Run, SamplingSession
from tx.tinker.store.usage import check_quota
from tx.training.optimizer import adamw_step
from tx.training.state import AdamParams, TrainingState

COOKBOOK_DOWNLOAD = "tinker_cookbook.weights.download"  # how it labels the run that it exports a checkpoint through


class Barriers:
    def __init__(self, context: EngineContext, states: LiveStates) -> None:
        self._context, self._states = context, states

    def run(self, work: Work) -> None:
        {"optim_step": self._step, "load_weights": self._load}.get(work.kind, self._save)(work)

    def _step(self, work: Work) -> None:
        state, norm = self._states.get(work.owner), 0.0
        if examples := state.examples:  # as in torch, there is no step without a backward pass
            scale = 1 / examples if self._context.settings.loss_reduction == "mean" else 1.0
            try:
                state, norm = adamw_step(state, AdamParams(**work.arguments), scale)
            except TxError as error:
                self._states.drop_gradient(work, self._context.failure(work, error))
                return
        self._states.replace(work, state, {"metrics": {"grad_norm:mean": norm, "examples:sum": examples}})

    def _load(self, work: Work) -> None:
        state = self._context.read_state(work.arguments["location"], work.arguments["path"])
        result = {"type": "load_weights", "model_id": work.owner, "path": work.arguments["path"]}
        self._states.replace(work, state if work.arguments["optimizer"] else TrainingState(state.adapter), result)

    def _save(self, work: Work) -> None:
        arguments, settings = work.arguments, self._context.settings
        kind, name, ttl = arguments["checkpoint_kind"], arguments["name"], arguments["ttl_seconds"]
        with self._context.database.read() as session:
            older = None if name is None else named(session, work.owner, kind, name)
        if older is not None and not arguments.get("overwrite"):
            remedy = "pass overwrite=True" if kind == "weights" else "delete it first"
            raise TxError(f"{older.path} exists; choose another name, or {remedy}")
        files = self._files(work, kind)
        with self._context.database.read() as session:
            size, replaces = sum(map(len, files.values())), older.id if older else ""
            check_quota(session, work.tenant, settings.max_disk_bytes, "this checkpoint", size, replaces=replaces)
        root = settings.checkpoint_dir if settings.checkpoint_dir and name is not None else "checkpoints"
        checkpoint = Checkpoint(
            id=work.id,  # so that a second try overwrites the files of the first
            tenant=work.tenant,
            run_id=work.owner,
            kind=kind,
            name=name,
            location=f"{root}/{work.id}",
            files={file: len(data) for file, data in files.items()},
            user_metadata=arguments.get("user_metadata") or {},
            expires=None if ttl is None else time.time() + ttl,
        )
        self._context.storage.write(checkpoint.location, files)
        result: dict[str, Any] = {"type": work.kind}
        result |= {"path": checkpoint.path} if name else {"sampling_session_id": arguments["sampling_session_id"]}
        with self._context.answering(work, result) as session:
            if older is not None:
                session.connection().execute(update(Checkpoint).where(col(Checkpoint.id) == older.id).values(expires=0))
            if name is None:
                _open_sampling_session(session, work)
            session.add(checkpoint)

    def _files(self, work: Work, kind: str) -> dict[str, bytes]:
        state = self._states.get(work.owner, to_save=True)
        if kind == "weights":
            return {STATE_FILE: encode_state(dataclasses.replace(state, gradient={}, examples=0))}
        if kind == "sampler_weights":
            return {STATE_FILE: encode_state(TrainingState(state.adapter))}
        with self._context.database.read() as session:
            for_cookbook = session.get_one(Run, work.owner).user_metadata.get("created_by") == COOKBOOK_DOWNLOAD
        architecture = self._states.architectures[work.base_model]
        files = peft_files(state.adapter, architecture, work.base_model, stacked=for_cookbook)
        return encrypted(files, keys) if (keys := work.arguments["recipients"]) else files


def _open_sampling_session(session: Session, work: Work) -> None:
    if session.get(SamplingSession, work.arguments["sampling_session_id"]) is not None:
        raise TxError(f"the sampling session {work.arguments['sampling_session_id']} exists")
    follows, execute = work.owner if work.arguments["inflight"] else None, session.connection().execute
    earlier = (col(Checkpoint.run_id) == work.owner, col(Checkpoint.name).is_(None), col(Checkpoint.expires).is_(None))
    execute(update(Checkpoint).where(*earlier).values(expires=time.time() + IDLE_SAMPLER_SECONDS))
    if follows is not None:
        execute(update(SamplingSession).where(col(SamplingSession.follows) == follows).values(checkpoint_id=work.id))
    session.add(
        SamplingSession(
            id=work.arguments["sampling_session_id"],
            tenant=work.tenant,
            session_id=session.get_one(Run, work.owner).session_id,
            base_model=work.base_model,
            checkpoint_id=work.id,
            follows=follows,
        )
    )
