"""The states of the runs in training: the last few in memory, and all on disk.

A state is written at each step. A gradient is written only when it must leave memory; until then its requests stay
open, and a new engine runs them again.
"""

import dataclasses
import logging
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from sqlmodel import Session, col, select

from tx.checkpoints.state_file import STATE_FILE, encode_state
from tx.error import TxError
from tx.models.adapter import LoraConfig, new_adapter
from tx.models.architecture import Architecture
from tx.tinker.engine.context import EngineContext
from tx.tinker.store import queue
from tx.tinker.store.queue import Work
from tx.tinker.store.tables import Run, new_id
from tx.training.job import Job
from tx.training.state import TrainingState

logger = logging.getLogger(__name__)

FOLDER = "live"


class LiveStates:
    def __init__(self, context: EngineContext, architectures: Mapping[str, Architecture]) -> None:
        self._context, self.architectures = context, architectures
        self._held: OrderedDict[str, TrainingState] = OrderedDict()
        self._unwritten: dict[str, int] = {}  # the last seq_id in a gradient that is only in memory
        self._remove_strays()

    def get(self, run_id: str, *, to_save: bool = False) -> TrainingState:
        """Returns a run's training state, from memory, from disk, or newly initialized.

        A run that lost a gradient takes no more steps, but with `to_save` its last state can still be read for saving.
        """
        with self._context.database.read() as session:
            run = session.get_one(Run, run_id)
        if run.ended:
            raise TxError(f"the run {run_id} has ended")
        if run.error is not None and not (to_save and run.state_location):
            raise TxError(f"the run {run_id} cannot go on: {run.error}")
        if run_id in self._held:
            state = self._held[run_id]
        elif run.state_location is None:
            state = TrainingState(new_adapter(self.architectures[run.base_model], LoraConfig(**run.lora), run.seed))
        else:
            state = self._context.read_state(run.state_location, f"the state of the run {run_id}")
        self._hold(run_id, state)
        return state

    def add_gradient(self, work: Work, job: Job) -> None:
        """Adds a finished job's gradient to its run's: all of it or, if that fails, none."""
        state = self.get(work.owner)
        held = state.gradient
        with np.errstate(over="ignore"):
            sums = {name: held[name] + tensor if name in held else tensor for name, tensor in job.gradient.items()}
        if not all(np.isfinite(tensor).all() for tensor in sums.values()):
            raise TxError("the gradient overflows, so this request added nothing; check its inputs")
        state.gradient, state.examples = held | sums, state.examples + len(job.lengths)
        self._unwritten[work.owner] = work.seq_id

    def replace(self, work: Work, state: TrainingState, result: dict[str, Any]) -> None:
        """Stores a run's new state and answers the request in one commit, so that the request is applied once."""
        location = self._write(state)
        with self._context.answering(work, result) as session:
            before = self._point_at(session, work.owner, location, work.seq_id)
        self._settle(work.owner, before)
        self._hold(work.owner, state)

    def drop_gradient(self, work: Work, result: dict[str, Any]) -> None:
        """Clears a run's gradient, and answers the request that is the cause in the same commit."""
        self.replace(work, dataclasses.replace(self.get(work.owner), gradient={}, examples=0), result)

    def forget_ended(self) -> None:
        with self._context.database.read() as session:
            ended = session.exec(select(Run.id).where(col(Run.id).in_(self._held), col(Run.ended))).all()
        for run_id in ended:
            del self._held[run_id]
            self._unwritten.pop(run_id, None)

    def _hold(self, run_id: str, state: TrainingState) -> None:
        self._held[run_id] = state
        self._held.move_to_end(run_id)
        for idle in list(self._held)[: -self._context.settings.max_lora_adapters]:
            if idle in self._unwritten:
                try:
                    location = self._write(self._held[idle])
                except OSError as error:
                    logger.warning("%s stays in memory, since it cannot be written: %s", idle, error)
                    return
                with self._context.database.write() as session:
                    before = self._point_at(session, idle, location, self._unwritten[idle])
                self._settle(idle, before)
            del self._held[idle]

    def _write(self, state: TrainingState) -> str:
        location = f"{FOLDER}/{new_id()}"
        self._context.storage.write(location, {STATE_FILE: encode_state(state)})
        return location

    @staticmethod
    def _point_at(session: Session, run_id: str, location: str, seq_id: int) -> str | None:
        run = session.get_one(Run, run_id)
        before, run.state_location = run.state_location, location
        queue.close_through(session, run_id, seq_id)
        return before

    def _settle(self, run_id: str, replaced: str | None) -> None:
        self._unwritten.pop(run_id, None)
        try:
            if replaced is not None:
                self._context.storage.delete(replaced)
        except OSError as error:
            logger.warning("cannot remove %s: %s", replaced, error)

    def _remove_strays(self) -> None:
        """Deletes the state folders that no run refers to: an engine was writing or replacing them when it died."""
        with self._context.database.read() as session:
            used = set(session.exec(select(Run.state_location).where(col(Run.state_location).is_not(None))))
        for folder in (self._context.settings.state_dir / FOLDER).glob("*"):
            if f"{FOLDER}/{folder.name}" not in used:
                self._context.storage.delete(f"{FOLDER}/{folder.name}")
