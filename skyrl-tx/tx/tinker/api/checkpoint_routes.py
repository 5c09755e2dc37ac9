"""Routes that list runs and checkpoints, and that copy, delete, expire, publish and download checkpoints."""

import contextlib
import datetime
import hashlib
import hmac
import time
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from fastapi.responses import StreamingResponse
from sqlmodel import Session, col, func, select

from tx.error import NotFound, TxError, Unauthorized
from tx.tinker.api import bodies
from tx.tinker.api.service import Server, Service, Tenant, check_unfinished, owned
from tx.tinker.api.session_routes import IdInPath, Limit, Offset, as_strings
from tx.tinker.store import checkpoints
from tx.tinker.store.tables import Checkpoint, ClientSession, Run, new_id
from tx.tinker.store.usage import check_quota

router = APIRouter(prefix="/api/v1")

URL_SECONDS = 3600
_ONE = "/training_runs/{run_id}/checkpoints/{kind}/{name}"

Word = Annotated[str, Path(max_length=200)]


@router.get("/training_runs")
def list_runs(
    server: Server, tenant: Tenant, limit: Limit = 20, offset: Offset = 0, project_id: str | None = None
) -> dict[str, Any]:
    if project_id is not None:
        raise TxError("project_id is not offered")
    with server.database.read() as session:
        runs, cursor = _page(session, Run, [Run.tenant == tenant], limit, offset)
        return {"training_runs": [_run(session, run) for run in runs], "cursor": cursor}


@router.get("/training_runs/{run_id}")
def get_run(run_id: IdInPath, server: Server, tenant: Tenant) -> dict[str, Any]:
    with server.database.read() as session:
        return _run(session, owned(session, Run, run_id, tenant))


@router.get("/training_runs/{run_id}/checkpoints")
def list_run_checkpoints(run_id: IdInPath, server: Server, tenant: Tenant) -> dict[str, Any]:
    with server.database.read() as session:
        found = _of_run(session, run := owned(session, Run, run_id, tenant))
        return {"checkpoints": [_checkpoint(run, each) for each in found]}


@router.get("/checkpoints")
def list_checkpoints(server: Server, tenant: Tenant, limit: Limit = 100, offset: Offset = 0) -> dict[str, Any]:
    with server.database.read() as session:
        found, cursor = _page(session, Checkpoint, [Checkpoint.tenant == tenant, *_listed()], limit, offset)
        listed = [_checkpoint(session.get_one(Run, each.run_id), each) for each in found]
    return {"checkpoints": listed, "cursor": cursor}


@router.post("/weights_info")
def weights_info(body: bodies.AboutPath, server: Server, tenant: Tenant) -> dict[str, Any]:
    with server.database.read() as session:
        run = session.get_one(Run, checkpoints.at_path(session, tenant, body.tinker_path).run_id)
    lora = dict(run.lora)
    return {"base_model": run.base_model, "is_lora": True, "lora_rank": lora.pop("rank"), **lora}


@router.post("/copy_weights")
def copy_weights(body: bodies.CopyWeights, http: Request, server: Server, tenant: Tenant) -> dict[str, str]:
    """Gives the key a checkpoint of its own that shares the source's files, in a new run that cannot be trained."""
    if (body.session_id is None) != (body.model_seq_id is None):
        raise TxError("give both session_id and model_seq_id, or neither")
    # The SDK resends with the same idempotency key, which then finds the copy that was made.
    attempt = f"{tenant} {body.source_path} {http.headers.get('x-idempotency-key') or new_id()}"
    session_id = body.session_id or hashlib.sha256(attempt.encode(errors="replace")).hexdigest()[:32]
    run_id = f"{session_id}:train:{body.model_seq_id or 0}"
    metadata = {"copied_from": body.source_path, "project_id": body.destination_project_id or ""}
    with server.database.write() as session:
        if body.session_id is not None:
            check_unfinished(session, session_id, tenant)
        if (run := session.get(Run, run_id)) is not None:
            if not run.ended or run.user_metadata != metadata or not (made := _of_run(session, run)):
                raise TxError(f"the run {run_id} exists")
            return {"tinker_path": made[0].path}
        source = checkpoints.at_path(session, tenant, body.source_path)
        session.refresh(source, with_for_update=True)  # so that its files are not deleted meanwhile
        size = 0 if source.tenant == tenant else sum(source.files.values())
        check_quota(session, tenant, server.settings.max_disk_bytes, "the copy", size)
        if body.session_id is None:
            details = bodies.CreateSession().model_dump(exclude={"type"})
            session.add(ClientSession(id=session_id, tenant=tenant, details=details, finished=True))
        kept = session.get_one(Run, source.run_id).model_dump(include={"base_model", "lora", "seed"})
        kept |= {"state_bytes": 0, "ended": True}
        session.add(Run(id=run_id, tenant=tenant, session_id=session_id, user_metadata=metadata, **kept))
        kept = source.model_dump(include={"kind", "name", "location", "files", "user_metadata"})
        expires = body.ttl_seconds and time.time() + body.ttl_seconds
        session.add(copy := Checkpoint(id=new_id(), tenant=tenant, run_id=run_id, expires=expires, **kept))
    return {"tinker_path": copy.path}


@router.delete(_ONE)
def delete_checkpoint(run_id: IdInPath, kind: Word, name: Word, server: Server, tenant: Tenant) -> None:
    expired = _change(server, tenant, (run_id, kind, name), expires=0)
    with contextlib.suppress(OSError):  # it is out of reach already, and the engine's sweep tries its files again
        checkpoints.remove(server.database, server.storage, expired)


@router.post(_ONE + "/publish")
def publish(run_id: IdInPath, kind: Word, name: Word, server: Server, tenant: Tenant) -> None:
    _change(server, tenant, (run_id, kind, name), public=True)


@router.delete(_ONE + "/publish")
def unpublish(run_id: IdInPath, kind: Word, name: Word, server: Server, tenant: Tenant) -> None:
    _change(server, tenant, (run_id, kind, name), public=False)


@router.put(_ONE + "/ttl")
def set_ttl(run_id: IdInPath, kind: Word, name: Word, body: bodies.SetTtl, server: Server, tenant: Tenant) -> None:
    _change(server, tenant, (run_id, kind, name), expires=body.ttl_seconds and time.time() + body.ttl_seconds)


@router.get("/training_runs/{run_id}/checkpoints/external_weights/{name}/external_weights_urls")
def download_urls(run_id: IdInPath, name: Word, http: Request, server: Server, tenant: Tenant) -> dict[str, Any]:
    with server.database.read() as session:
        found = checkpoints.at_path(session, tenant, f"tinker://{run_id}/external_weights/{name}")
    expires, urls = int(time.time()) + URL_SECONDS, {}
    for file in found.files:
        url = http.url_for("download", checkpoint_id=found.id, file=file)
        urls[file] = str(url.include_query_params(expires=expires, signature=_sign(server, found.id, file, expires)))
    return {"urls": urls, "expires": _time(expires)}


@router.get("/downloads/{checkpoint_id}/{file}")
def download(checkpoint_id: IdInPath, file: Word, expires: int, signature: str, server: Server) -> StreamingResponse:
    genuine = hmac.compare_digest(signature.encode(), _sign(server, checkpoint_id, file, expires).encode())
    if not genuine or expires < time.time():
        raise Unauthorized("this URL has expired, or is not one that the server gave")
    with server.database.read() as session:
        found = session.exec(select(Checkpoint).where(Checkpoint.id == checkpoint_id, checkpoints.unexpired())).first()
    if found is None:
        raise NotFound("the checkpoint has expired or been deleted")
    try:
        opened = server.storage.open(found.location, file)
    except FileNotFoundError as error:
        raise NotFound("the checkpoint's files are gone from the server's storage") from error

    def chunks() -> Iterator[bytes]:
        with opened:
            yield from iter(lambda: opened.read(2**20), b"")

    size = {"Content-Length": str(found.files[file])}
    return StreamingResponse(chunks(), headers=size, media_type="application/octet-stream")


def _sign(server: Service, checkpoint_id: str, file: str, expires: int) -> str:
    return hmac.new(server.signing_key, f"{checkpoint_id}/{file}/{expires}".encode(), hashlib.sha256).hexdigest()


def _change(server: Service, tenant: str, parts: tuple[str, str, str], **values: Any) -> Checkpoint:
    with server.database.write() as session:
        found = checkpoints.at_path(session, tenant, "tinker://" + "/".join(parts), own=True)
        return found.sqlmodel_update(values)


def _listed() -> list[Any]:
    return [col(Checkpoint.name).is_not(None), checkpoints.unexpired()]


def _of_run(session: Session, run: Run) -> list[Checkpoint]:
    query = select(Checkpoint).where(Checkpoint.run_id == run.id, *_listed())
    return list(session.exec(query.order_by(col(Checkpoint.created).desc())))


def _page(session: Session, table: Any, conditions: list[Any], limit: int, offset: int) -> tuple[Any, dict[str, int]]:
    query = select(table).where(*conditions).order_by(table.created.desc()).limit(limit).offset(offset)
    total = session.exec(select(func.count()).select_from(table).where(*conditions)).one()
    return session.exec(query).all(), {"offset": offset, "limit": limit, "total_count": total}


def _run(session: Session, run: Run) -> dict[str, Any]:
    newest = {each.kind: _checkpoint(run, each) for each in reversed(_of_run(session, run))}
    return {
        "training_run_id": run.id,
        "base_model": run.base_model,
        "model_owner": run.tenant,
        "is_lora": True,
        "lora_rank": run.lora["rank"],
        "corrupted": run.error is not None,
        "last_request_time": _time(run.last_request),
        "last_checkpoint": newest.get("weights"),
        "last_sampler_checkpoint": newest.get("sampler_weights"),
        "user_metadata": as_strings(run.user_metadata),
    }


def _checkpoint(run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "checkpoint_id": f"{checkpoint.kind}/{checkpoint.name}",
        "checkpoint_type": "training" if checkpoint.kind == "weights" else checkpoint.kind.removesuffix("_weights"),
        "time": _time(checkpoint.created),
        "tinker_path": checkpoint.path,
        "size_bytes": sum(checkpoint.files.values()),
        "public": checkpoint.public,
        "user_metadata": as_strings(checkpoint.user_metadata),
        "expires_at": checkpoint.expires and _time(checkpoint.expires),
        "base_model": run.base_model,
    }


def _time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()
