"""Routes for the server's health, metrics and capabilities, for sessions, and for retrieving futures."""

import json
import time
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sqlmodel import col, select
from starlette.concurrency import run_in_threadpool

from tx.error import TxError
from tx.tinker.api import bodies, monitoring
from tx.tinker.api.answers import pass_output, sample_output
from tx.tinker.api.service import Server, Tenant, check_unfinished, owned
from tx.tinker.store import queue
from tx.tinker.store.tables import ClientSession, Request, Run, SamplingSession
from tx.tinker.store.usage import usage_by_tenant

router = APIRouter(prefix="/api/v1")
unprefixed = APIRouter()

LONG_POLL_SECONDS = 30  # the SDK gives up at 45
_PROTOBUF = {"forward": pass_output, "forward_backward": pass_output, "sample": sample_output}

IdInPath = Annotated[str, Path(pattern=bodies.ID_PATTERN)]
Limit = Annotated[int, Query(ge=0, le=10_000)]
Offset = Annotated[int, Query(ge=0, lt=2**31)]


@router.get("/healthz")
async def health(server: Server) -> Response:
    if server.engine.ready:
        return JSONResponse({"status": "ok"})
    return JSONResponse({"detail": "the engine is starting again; requests are queued meanwhile"}, 503)


@unprefixed.get("/metrics")
def metrics(server: Server) -> Response:
    with server.database.read() as session:
        usage = usage_by_tenant(session).values()
        monitoring.QUEUED.set(queue.count_waiting(session))
    monitoring.RUNS.set(sum(each.runs for each in usage))
    monitoring.DISK_BYTES.set(sum(each.total for each in usage))
    monitoring.ENGINE_READY.set(server.engine.ready)
    return Response(generate_latest(monitoring.REGISTRY), media_type=CONTENT_TYPE_LATEST)


@router.post("/client/config")
async def client_config(server: Server) -> dict[str, Any]:
    return {
        # A run's requests then arrive in order, so a gap in seq_id is a refusal and never something to wait for.
        "parallel_fwdbwd_chunks": False,
        "fwdbwd_max_chunk_len": 2**20,  # a call that is one request fails whole
        "proto_compress_fwdbwd": True,
        "fwdbwd_max_chunk_bytes_count": server.chunk_bytes,
    }


@router.post("/client/dynamic_config")
async def dynamic_config() -> dict[str, Any]:
    return {"sample_cancel_enabled": True}


@router.post("/telemetry")
async def telemetry() -> dict[str, str]:
    """Nothing is kept."""
    return {"status": "accepted"}


@router.get("/get_server_capabilities")
async def capabilities(server: Server) -> dict[str, Any]:
    listed = [
        {"model_name": name, "max_context_length": model.max_sample_length, "trainable": True, "sampleable": True}
        for model in server.models
        for name in model.names
    ]
    return {"supported_models": listed}


@router.post("/create_session")
def create_session(body: bodies.CreateSession, server: Server, tenant: Tenant) -> dict[str, str]:
    with server.database.write() as session:
        session.add(created := ClientSession(tenant=tenant, details=body.model_dump(exclude={"type"})))
    return {"type": "create_session", "session_id": created.id}


@router.post("/session_heartbeat")
def heartbeat(body: bodies.Heartbeat, server: Server, tenant: Tenant) -> dict[str, str]:
    with server.database.write() as session:
        check_unfinished(session, body.session_id, tenant)
        session.get_one(ClientSession, body.session_id).last_heard = time.time()
    return {"type": "session_heartbeat"}


@router.post("/sessions/{session_id}/finish")
def finish_session(session_id: IdInPath, server: Server, tenant: Tenant) -> None:
    with server.database.write() as session:
        owned(session, ClientSession, session_id, tenant).finished = True
    samplers = select(SamplingSession.id).where(SamplingSession.session_id == session_id)
    server.abandon("its session finished", col(Request.owner).in_(samplers))


@router.get("/sessions")
def list_sessions(server: Server, tenant: Tenant, limit: Limit = 20, offset: Offset = 0) -> dict[str, Any]:
    query = select(ClientSession.id).where(ClientSession.tenant == tenant).order_by(col(ClientSession.created).desc())
    with server.database.read() as session:
        return {"sessions": session.exec(query.limit(limit).offset(offset)).all()}


@router.get("/sessions/{session_id}")
def get_session(session_id: IdInPath, server: Server, tenant: Tenant) -> dict[str, Any]:
    with server.database.read() as session:
        details = owned(session, ClientSession, session_id, tenant).details
        runs = session.exec(select(Run.id).where(Run.session_id == session_id).order_by(col(Run.created))).all()
        samplers = session.exec(select(SamplingSession.id).where(SamplingSession.session_id == session_id)).all()
    return {
        "training_run_ids": runs,
        "sampler_ids": samplers,
        "user_metadata": as_strings(details["user_metadata"]),
        "display_name": details["display_name"],
    }


@router.post("/retrieve_future")
async def retrieve_future(body: bodies.Retrieve, server: Server, tenant: Tenant) -> Response:
    request = await server.answer_to(tenant, body.request_id, LONG_POLL_SECONDS)
    if request is None:
        state = "active" if server.engine.ready else "paused_capacity"
        return JSONResponse({"type": "try_again", "request_id": body.request_id, "queue_state": state}, 408)
    if "error" in request.result or request.kind not in _PROTOBUF:
        return JSONResponse(request.result)
    return Response(await run_in_threadpool(_PROTOBUF[request.kind], request), media_type="application/x-protobuf")


@router.post("/cancel_future")
def cancel_future(body: bodies.AboutRequest, server: Server, tenant: Tenant) -> None:
    """Stops a sample. One that has been answered keeps its answer."""
    if (kind := server.request(tenant, body.request_id).kind) != "sample":
        raise TxError(f"only a sample can be cancelled, and this request is a {kind}")
    server.abandon("the request was cancelled", Request.id == body.request_id)


def as_strings(metadata: dict[str, Any] | None) -> dict[str, str] | None:
    """Converts metadata values to strings: the SDK sends any JSON, but reads back only strings."""
    return (
        {key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()}
        if metadata
        else None
    )
