"""Routes that create sampling sessions and queue sampling requests."""

import secrets
import time
from typing import Any

import numpy as np
from fastapi import APIRouter
from sqlmodel import Session, select

from tx.error import NotFound, TooLarge, TxError
from tx.sampling.params import STABILITY_TOKENS, SampleParams
from tx.tinker.api import bodies
from tx.tinker.api.base_models import ServedModel
from tx.tinker.api.datums import MAX_TARGETS, check_tokens, rows_of_csr
from tx.tinker.api.service import Server, Service, Tenant, check_unfinished, owned
from tx.tinker.api.session_routes import IdInPath
from tx.tinker.store import checkpoints, queue
from tx.tinker.store.tables import Checkpoint, Request, Run, SamplingSession, new_id

router = APIRouter(prefix="/api/v1")

MAX_LOGPROBS = 2**25  # in one answer


@router.post("/create_sampling_session")
def create_sampling_session(body: bodies.CreateSamplingSession, server: Server, tenant: Tenant) -> dict[str, str]:
    sampler_id = f"{body.session_id}:sample:{body.sampling_session_seq_id}"
    with server.database.write() as session:
        check_unfinished(session, body.session_id, tenant)
        model, found = named_weights(session, server, tenant, body.base_model, body.model_path)
        if (sampler := session.get(SamplingSession, sampler_id)) is None:
            source = {"base_model": model.name} | ({"checkpoint_id": found.id, "path": found.path} if found else {})
            session.add(SamplingSession(id=sampler_id, tenant=tenant, session_id=body.session_id, **source))
        elif (sampler.base_model, sampler.checkpoint_id) != (model.name, found and found.id):
            raise TxError(f"the sampling session {sampler_id} exists, with other weights")
    return {"type": "create_sampling_session", "sampling_session_id": sampler_id}


@router.get("/samplers/{sampler_id}")
def get_sampler(sampler_id: IdInPath, server: Server, tenant: Tenant) -> dict[str, Any]:
    with server.database.read() as session:
        sampler = owned(session, SamplingSession, sampler_id, tenant)
    model = server.models.find(sampler.base_model)
    name = sampler.base_model if model is None else model.tokenizer_id  # the SDK loads the tokenizer by it
    return {"sampler_id": sampler_id, "base_model": name, "model_path": sampler.path}


@router.post("/asample")
def sample(body: bodies.Sample, server: Server, tenant: Tenant) -> dict[str, Any]:
    if body.sampling_session_id is not None and (body.seq_id is None or body.model_path is not None):
        raise TxError("with a sampling_session_id, give a seq_id and no model_path")
    with server.database.read() as session:
        if body.sampling_session_id is None:
            sampler, (model, found) = None, named_weights(session, server, tenant, body.base_model, body.model_path)
        else:
            sampler = owned(session, SamplingSession, body.sampling_session_id, tenant)
            model = server.models.behind(sampler.base_model, body.base_model, f"the sampling session {sampler.id}")
    tokens = [token for chunk in body.prompt.chunks for token in chunk.tokens]
    request = sample_request(model, tenant, tokens, body, body.target_prompt_logprobs)
    with server.database.write() as session:
        if sampler is None:
            request_id = submit_sample(session, server, request, found)
        else:
            request.owner, request.seq_id = sampler.id, body.seq_id or 0
            request_id = queue.sent_before(session, request.owner, request.seq_id, "sample") or submit_sample(
                session, server, request, _weights_of(session, session.get_one(SamplingSession, sampler.id))
            )
    server.engine.wake()
    return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}:{at}" for at in range(body.num_samples)]}


def named_weights(
    session: Session, server: Service, tenant: str, base_model: str | None, path: str | None
) -> tuple[ServedModel, Checkpoint | None]:
    """Finds the base model, and the checkpoint if there is one, that a request wants to sample from."""
    if path is None:
        if base_model is None:
            raise TxError("give base_model or model_path")
        return server.models.get(base_model), None
    found = checkpoints.at_path(session, tenant, path)
    if found.kind == "external_weights":
        raise TxError(f"{path} is for downloading; sample one from save_weights_for_sampler")
    return server.models.behind(session.get_one(Run, found.run_id).base_model, base_model, path), found


def submit_sample(session: Session, server: Service, request: Request, weights: Checkpoint | None) -> str:
    request.arguments = request.arguments | {"location": weights and weights.location}
    return queue.submit(session, request, server.settings.max_queue_depth)


def sample_request(
    served: ServedModel, tenant: str, tokens: list[int], draw: bodies.Draw, targets: bodies.Targets | None = None
) -> Request:
    prompt = check_tokens(np.array(tokens, np.int64), served, "the prompt")
    asked, model, last = draw.sampling_params, served.architecture, draw.prompt_logprobs_last_n
    limit = served.max_sample_length
    max_tokens = asked.max_tokens or max(1, limit - len(prompt))
    if not len(prompt):
        raise TxError("the prompt is empty")
    if len(prompt) + max_tokens > limit:
        raise TooLarge(
            f"the prompt's {len(prompt)} tokens and max_tokens {max_tokens} are over the limit of {limit}, "
            "the lower of the server's max_sequence_length and sample_cache_tokens"
        )
    if last is not None and not (draw.prompt_logprobs and last < len(prompt)):
        raise TxError("prompt_logprobs_last_n needs prompt_logprobs, and must be less than the prompt's length")
    each = 1 + draw.topk_sample_logprobs + (STABILITY_TOKENS if draw.record_stability_info else 0)
    if draw.num_samples * max_tokens * each + len(prompt) * draw.topk_prompt_logprobs > MAX_LOGPROBS:
        raise TooLarge(f"the answer could hold over {MAX_LOGPROBS:,} logprobs; lower max_tokens or num_samples")
    stops = model.end_ids if asked.stop is None else [asked.stop] if isinstance(asked.stop, str) else asked.stop
    if wrong := [stop for stop in stops if isinstance(stop, int) and not 0 <= stop < model.vocabulary]:
        raise TxError(f"stop holds the token id {wrong[0]}; the model's ids are 0 to {model.vocabulary - 1}")
    params = SampleParams(
        max_tokens=max_tokens,
        seed=secrets.randbits(64) if asked.seed is None else asked.seed % 2**64,
        temperature=asked.temperature,
        top_k=asked.top_k if 0 < asked.top_k < model.vocabulary else 0,
        top_p=asked.top_p,
        stop_ids=tuple(stop for stop in stops if isinstance(stop, int)),
        stop_strings=tuple(stop for stop in stops if isinstance(stop, str)),
        scored_prompt_tokens=(last or len(prompt) - 1) if draw.prompt_logprobs or draw.topk_prompt_logprobs else 0,
        record_stability_info=bool(draw.record_stability_info),
        **draw.model_dump(include={"num_samples", "topk_prompt_logprobs", "topk_sample_logprobs"}),
    )
    arguments: dict[str, Any] = {"params": params.model_dump(), "prompt_logprobs": bool(draw.prompt_logprobs)}
    tensors = {"prompt": prompt}
    if targets is not None:
        tensors["targets"] = _target_cells(targets, served, len(prompt))
        arguments |= {"target_shape": targets.shape, "sparse_targets": targets.sparse_crow_indices is not None}
    source: dict[str, Any] = {"tenant": tenant, "base_model": served.name, "owner": new_id(), "seq_id": 0}
    return Request(kind="sample", arguments=arguments, tensors=queue.pack(tensors), **source)


def _target_cells(targets: bodies.Targets, model: ServedModel, length: int) -> np.ndarray:
    """Checks `target_prompt_logprobs`, and returns the row, column and token id of each of its cells, by row."""
    name, (height, width), ids = "target_prompt_logprobs", targets.shape, np.array(targets.data, np.int64)
    if height != length - 1:
        raise TxError(f"{name} has {height} rows; it needs one for each prompt token but the first, {length - 1}")
    if width >= 2**31:
        raise TooLarge(f"{name} has over {2**31 - 1:,} columns")
    if targets.sparse_crow_indices is None and targets.sparse_col_indices is None:
        if len(ids) != height * width:
            raise TxError(f"{name} has {len(ids)} values, which is not its shape {targets.shape}")
        rows, columns = np.divmod(np.arange(len(ids)), max(width, 1))
    else:
        starts = np.array(targets.sparse_crow_indices or [], np.int64)
        columns = np.array(targets.sparse_col_indices or [], np.int64)
        rows = rows_of_csr(targets.shape, len(ids), starts, columns, name)
    if not check_tokens(ids[ids != -1], model, name).size:
        raise TxError(f"{name} names no token")
    if np.bincount(rows).max() > MAX_TARGETS:
        raise TooLarge(f"{name} has a row of over {MAX_TARGETS} cells")
    return np.stack([rows, columns, ids], 1).astype(np.int32)


def _weights_of(session: Session, sampler: SamplingSession) -> Checkpoint | None:
    check_unfinished(session, sampler.session_id, sampler.tenant)
    if sampler.checkpoint_id is None:
        return None
    query = select(Checkpoint).where(Checkpoint.id == sampler.checkpoint_id, checkpoints.unexpired())
    found = session.exec(query).first()
    if found is None or found.tenant != sampler.tenant and not found.public:
        raise NotFound(f"the weights of {sampler.path or sampler.id} have expired, or were deleted or unpublished")
    if found.name is None and found.expires is not None:
        found.expires = max(found.expires, time.time() + checkpoints.IDLE_SAMPLER_SECONDS)
    return found
