"""Routes that create training runs and queue their work."""

import functools
import re
import secrets
import time
from typing import Any

import fastapi
from google.protobuf.message import DecodeError
from sqlmodel import Session, select
from starlette.concurrency import run_in_threadpool
from tinker.proto import tinker_public_pb2 as proto

from tx.checkpoints.peft_files import parse_recipients
from tx.error import TxError
from tx.models.adapter import LoraConfig, parameter_count
from tx.tinker.api import bodies
from tx.tinker.api.answers import samples_of
from tx.tinker.api.base_models import ServedModel
from tx.tinker.api.datums import DatumReader, loss_config, payload_bytes
from tx.tinker.api.service import Server, Service, Tenant, check_unfinished, owned
from tx.tinker.store import checkpoints, queue
from tx.tinker.store.tables import Request, Run
from tx.tinker.store.usage import check_quota

router = fastapi.APIRouter(prefix="/api/v1")

STATE_BYTES = 12  # a parameter: its weight and two moments, in float32

type Future = dict[str, str]


@router.post("/create_model")
def create_model(body: bodies.CreateModel, server: Server, tenant: Tenant) -> Future:
    """It is answered at once: the engine makes the adapter from its seed when it is first used."""
    lora, run_id = body.lora_config, _run_id(body)
    if not (lora.train_attn or lora.train_mlp or lora.train_unembed):
        raise TxError("lora_config trains nothing; set train_attn, train_mlp or train_unembed")
    with server.database.write() as session:
        check_unfinished(session, body.session_id, tenant)
        if (request_id := queue.sent_before(session, run_id, 0, "create_model")) is None:
            model = server.models.get(body.base_model)
            run = _add_run(session, server, tenant, body, model, _lora_for(server, model, lora), lora.seed)
            request = _request(run, 0, "create_model", {})
            request.open, request.answered = False, time.time()
            request.result = {"type": "create_model", "model_id": run_id}
            session.add(request)
            request_id = request.id
    return {"request_id": request_id, "model_id": run_id}


@router.post("/load_weights")
def load_weights(body: bodies.LoadWeights, server: Server, tenant: Tenant) -> Future:
    run_id = _run_id(body)
    with server.database.write() as session:
        check_unfinished(session, body.session_id, tenant)
        if (request_id := queue.sent_before(session, run_id, 0, "load_weights")) is None:
            found = checkpoints.at_path(session, tenant, body.path)
            if found.kind == "external_weights":
                raise TxError(f"{body.path} is for downloading; load one from save_state or save_weights_for_sampler")
            if body.optimizer and found.kind != "weights":
                raise TxError(f"{body.path} has no optimizer state; only save_state keeps it")
            source = session.get_one(Run, found.run_id)
            model = server.models.behind(source.base_model, body.base_model, body.path)
            run = _add_run(session, server, tenant, body, model, LoraConfig(**source.lora), 0)
            arguments = {"path": body.path, "location": found.location, "optimizer": body.optimizer}
            request = _request(run, 0, "load_weights", arguments)
            request_id = queue.submit(session, request, server.settings.max_queue_depth)
    server.engine.wake()
    return {"request_id": request_id, "model_id": run_id}


@router.post("/get_info")
def get_info(body: bodies.AboutRun, server: Server, tenant: Tenant) -> dict[str, Any]:
    with server.database.read() as session:
        run = owned(session, Run, body.model_id, tenant)
    model, name = server.models.get(run.base_model), run.base_model
    data = {"arch": model.architecture.family, "model_name": name, "tokenizer_id": model.tokenizer_id}
    return {"model_id": run.id, "model_name": name, "model_data": data, "is_lora": True, "lora_rank": run.lora["rank"]}


_BINARY = {"application/x-protobuf": {"schema": {"type": "string", "format": "binary"}}}


@router.post("/forward_backward", openapi_extra={"requestBody": {"required": True, "content": _BINARY}})
async def forward_backward(http: fastapi.Request, server: Server, tenant: Tenant) -> Future:
    return await run_in_threadpool(_forward_backward, await http.body(), server, tenant)


@router.post("/optim_step")
def optim_step(body: bodies.OptimStep, server: Server, tenant: Tenant) -> Future:
    return _enqueue(server, tenant, body.model_id, body.seq_id, "optim_step", body.adam_params.model_dump())


@router.post("/save_weights")
def save_weights(body: bodies.SaveWeights, server: Server, tenant: Tenant) -> Future:
    arguments = {"name": body.path, "overwrite": body.overwrite, "user_metadata": body.user_metadata}
    return _save(server, tenant, body, "save_weights", "weights", arguments)


@router.post("/save_weights_for_sampler")
def save_weights_for_sampler(body: bodies.SaveForSampler, server: Server, tenant: Tenant) -> Future:
    if (body.path is None) == (body.sampling_session_seq_id is None):
        raise TxError("give either path or sampling_session_seq_id")
    if body.path is not None and body.kind == "inflight":
        raise TxError("an inflight save has no path")
    arguments = {"name": body.path, "user_metadata": body.user_metadata, "inflight": body.kind == "inflight"}
    arguments["sampling_session_id"] = f"{body.model_id.partition(':')[0]}:sample:{body.sampling_session_seq_id}"
    return _save(server, tenant, body, "save_weights_for_sampler", "sampler_weights", arguments)


@router.post("/save_weights_external")
def save_weights_external(body: bodies.SaveExternal, server: Server, tenant: Tenant) -> Future:
    if body.age_encryption_recipients == []:
        raise TxError("age_encryption_recipients is empty; leave it out to save without encryption")
    parse_recipients(body.age_encryption_recipients or [])
    arguments = {"name": body.path, "recipients": body.age_encryption_recipients}
    return _save(server, tenant, body, "save_weights_external", "external_weights", arguments)


def _run_id(body: bodies.NewRun) -> str:
    return f"{body.session_id}:train:{body.model_seq_id}"


def _lora_for(server: Service, model: ServedModel, asked: bodies.Lora) -> LoraConfig:
    """Returns the config of a new adapter.

    A tied unembedding gets no adapter by default, unless nothing else is trained. The cookbook cannot export one: it
    would merge it into the embedding too, and names it in a way that peft does not load.
    """
    config = LoraConfig(**asked.model_dump(exclude={"seed", "type"}))
    if model.architecture.tied and (asked.train_attn or asked.train_mlp) and not server.settings.adapt_tied_unembedding:
        return config.model_copy(update={"train_unembed": False})
    return config


def _add_run(
    session: Session,
    server: Service,
    tenant: str,
    body: bodies.NewRun,
    model: ServedModel,
    lora: LoraConfig,
    seed: int | None,
) -> Run:
    if lora.rank > server.settings.max_lora_rank:
        raise TxError(f"the rank {lora.rank} is over the server's max_lora_rank, {server.settings.max_lora_rank}")
    if session.get(Run, _run_id(body)) is not None:
        raise TxError(f"the run {_run_id(body)} exists")
    # The room is set aside now, so that a quota never refuses a step.
    size = STATE_BYTES * parameter_count(model.architecture, lora)
    check_quota(session, tenant, server.settings.max_disk_bytes, "a run of this rank", size)
    run = Run(
        id=_run_id(body),
        tenant=tenant,
        session_id=body.session_id,
        base_model=model.name,
        lora=lora.model_dump(),
        seed=secrets.randbits(63) if seed is None else seed % 2**63,
        user_metadata=body.user_metadata or {},
        state_bytes=size,
    )
    session.add(run)
    return run


def _request(run: Run, seq_id: int, kind: str, arguments: dict[str, Any], tensors: bytes | None = None) -> Request:
    source: dict[str, Any] = {"tenant": run.tenant, "owner": run.id, "base_model": run.base_model}
    return Request(seq_id=seq_id, kind=kind, arguments=arguments, tensors=tensors, **source)


def _forward_backward(data: bytes, server: Service, tenant: str) -> Future:
    try:
        request = proto.ForwardBackwardRequest.FromString(data)
    except DecodeError as error:
        raise TxError("the body is not a ForwardBackwardRequest in protobuf; tx needs SDK 0.43") from error
    if not re.fullmatch(bodies.ID_PATTERN, request.model_id) or request.seq_id < 1:
        raise TxError("the request needs a model_id, and a seq_id from 1 on")
    with server.database.read() as session:
        run = owned(session, Run, request.model_id, tenant)
    model, samples = server.models.get(run.base_model), functools.cache(functools.partial(_samples, server, tenant))

    def recorded(sequence_id: str) -> dict[str, Any]:
        parsed = re.fullmatch(r"([0-9a-f]{32}):([0-9]{1,4})", sequence_id)
        found = samples(parsed[1])[int(parsed[2]) :] if parsed else []
        if not found or "head" not in found[0]:
            raise TxError(f"this key sampled no sequence {sequence_id!r} with record_stability_info in the last day")
        return found[0]

    kind = "forward" if request.forward_only else "forward_backward"
    sizes = [0] if request.forward_only else [*map(payload_bytes, request.data)] or [0]
    # The SDK does not mark the parts of a call that it splits. It begins one where a datum would overfill the last.
    follows = request.seq_id == run.last_seq_id + 1 and run.last_pass_bytes > 0 and sizes[0] > 0
    arguments: dict[str, Any] = {"continues": follows and run.last_pass_bytes + sizes[0] > server.chunk_bytes}
    enqueue = functools.partial(_enqueue, server, tenant, run.id, request.seq_id, kind, size=sum(sizes))
    try:
        config = loss_config(request)
        tensors, widths = DatumReader(request, model, server.settings.max_request_bytes, recorded).read()
    except TxError as error:
        # The engine must know of it too: to drop the gradient of the call's earlier parts, and to fail its later ones.
        future = enqueue(arguments | {"refusal": str(error).encode(errors="replace").decode()[:2000]})
        if arguments["continues"]:
            return future
        raise
    return enqueue(arguments | {"loss": request.loss_fn, "config": config, "widths": widths}, queue.pack(tensors))


def _samples(server: Service, tenant: str, request_id: str) -> list[dict[str, Any]]:
    wanted = (Request.id == request_id, Request.tenant == tenant, Request.kind == "sample")
    with server.database.read() as session:
        data = session.exec(select(Request.result_tensors).where(*wanted)).first()
    return samples_of(queue.unpack(data)) if data else []


def _save(server: Service, tenant: str, body: bodies.Save, kind: str, makes: str, arguments: dict[str, Any]) -> Future:
    arguments = arguments | {"checkpoint_kind": makes, "ttl_seconds": body.ttl_seconds}
    return _enqueue(server, tenant, body.model_id, body.seq_id, kind, arguments)


def _enqueue(
    server: Service,
    tenant: str,
    run_id: str,
    seq_id: int,
    kind: str,
    arguments: dict[str, Any],
    tensors: bytes | None = None,
    *,
    size: int = 0,
) -> Future:
    with server.database.write() as session:
        run = owned(session, Run, run_id, tenant)
        if (request_id := queue.sent_before(session, run_id, seq_id, kind)) is None:
            check_unfinished(session, run.session_id, tenant)
            if run.ended:
                raise TxError(f"the run {run_id} only holds a copy; load its checkpoint to train from it")
            server.models.get(run.base_model)
            if seq_id <= run.last_seq_id:
                raise TxError(f"seq_id {seq_id} came after {run.last_seq_id}; a run's requests must be sent in order")
            request = _request(run, seq_id, kind, arguments, tensors)
            request_id = queue.submit(session, request, server.settings.max_queue_depth)
            run.last_seq_id, run.last_pass_bytes, run.last_request = seq_id, size, time.time()
    server.engine.wake()
    return {"request_id": request_id, "model_id": run_id}
