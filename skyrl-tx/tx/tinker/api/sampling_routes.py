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
from tx.tinker.api.datums import check_tokens
from tx.tinker.api.service import Server, Service, Tenant, check_unfinished, owned
from tx.tinker.api.session_routes import IdInPath
from tx.tinker.store import checkpoints, queue
from tx.tinker.store.tables import Checkpoint, Request, SamplingSession, new_id

router = APIRouter(prefix="/api/v1")

MAX_LOGPROBS = 2**25  # in one answer


@router.post("/create_sampling_session")
def create_sampling_session(body: bodies.CreateSamplingSession, server: Server, tenant: Tenant) -> dict[str, str]:
    sampler_id = f"{body.session_id}:sample:{body.sampling_session_seq_id}"
    with server.database.write() as session:
        check_unfinished(session, body.session_id, tenant)
        found = named_weights(session, server, tenant, body.base_model, body.model_path)
        if (sampler := session.get(SamplingSession, sampler_id)) is None:
            source = {} if found is None else {"checkpoint_id": found.id, "path": found.path}
            session.add(SamplingSession(id=sampler_id, tenant=tenant, session_id=body.session_id, **source))
        elif sampler.checkpoint_id != (found and found.id):
            raise TxError(f"the sampling session {sampler_id} exists, with other weights")
    return {"type": "create_sampling_session", "sampling_session_id": sampler_id}


@router.get("/samplers/{sampler_id}")
def get_sampler(sampler_id: IdInPath, server: Server, tenant: Tenant) -> dict[str, Any]:
    with server.database.read() as session:
        path = owned(session, SamplingSession, sampler_id, tenant).path
    return {"sampler_id": sampler_id, "base_model": server.settings.base_model, "model_path": path}


@router.post("/asample")
def sample(body: bodies.Sample, server: Server, tenant: Tenant) -> dict[str, Any]:
    request = sample_request(server, tenant, [token for chunk in body.prompt.chunks for token in chunk.tokens], body)
    with server.database.write() as session:
        request_id = None
        if body.sampling_session_id is not None:
            if body.seq_id is None or body.model_path is not None:
                raise TxError("with a sampling_session_id, give a seq_id and no model_path")
            server.check_base_model(body.base_model)
            sampler = owned(session, SamplingSession, body.sampling_session_id, tenant)
            request.owner, request.seq_id = sampler.id, body.seq_id
            request_id = queue.sent_before(session, sampler.id, body.seq_id, "sample")
        if request_id is None:
            if body.sampling_session_id is None:
                found = named_weights(session, server, tenant, body.base_model, body.model_path)
            else:
                found = _weights_of(session, sampler)
            request_id = submit_sample(session, server, request, found)
    server.engine.wake()
    return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}:{at}" for at in range(body.num_samples)]}


def named_weights(
    session: Session, server: Service, tenant: str, base_model: str | None, path: str | None
) -> Checkpoint | None:
    """Finds the checkpoint that a request wants to sample from. Returns None for the base model."""
    server.check_base_model(base_model)
    if path is None and base_model is None:
        raise TxError("give base_model or model_path")
    found = None if path is None else checkpoints.at_path(session, tenant, path)
    if found is not None and found.kind == "external_weights":
        raise TxError(f"{path} is for downloading; sample one from save_weights_for_sampler")
    return found


def submit_sample(session: Session, server: Service, request: Request, weights: Checkpoint | None) -> str:
    request.arguments = request.arguments | {"location": weights and weights.location}
    return queue.submit(session, request, server.settings.max_queue_depth)


def sample_request(server: Service, tenant: str, tokens: list[int], draw: bodies.Draw) -> Request:
    prompt = check_tokens(np.array(tokens, np.int64), server, "the prompt")
    asked, model, last = draw.sampling_params, server.architecture, draw.prompt_logprobs_last_n
    limit = server.max_sample_length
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
    arguments = {"params": params.model_dump(), "prompt_logprobs": bool(draw.prompt_logprobs)}
    tensors = queue.pack({"prompt": prompt})
    return Request(tenant=tenant, owner=new_id(), seq_id=0, kind="sample", arguments=arguments, tensors=tensors)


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
