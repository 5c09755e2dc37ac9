"""The durable queue. Each function works inside its caller's transaction."""

import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import sqlalchemy
from sqlalchemy import bindparam
from sqlmodel import Session, col, func, select, update

from tx.error import Busy, TxError
from tx.tinker.store.tables import Request, Run

type Arrays = Mapping[str, np.ndarray]


class Work(NamedTuple):
    """An open request, without its tensors."""

    number: int
    id: str
    tenant: str
    owner: str
    seq_id: int
    kind: str
    base_model: str
    created: float
    arguments: dict[str, Any]
    crashes: int
    answered: float | None


class Answer(NamedTuple):
    kind: str
    arguments: dict[str, Any]
    answered: float | None  # None: not yet
    result: dict[str, Any]
    result_tensors: bytes | None


def _columns(shape: Any) -> Any:
    return sqlalchemy.select(*(getattr(Request, name) for name in shape._fields))


# Every request runs these, and building a statement takes longer than running it.
_OF_TENANT, _WITH_ID = Request.tenant == bindparam("tenant"), Request.id == bindparam("key")
_SENT = select(Request.id, Request.kind).where(Request.owner == bindparam("owner"), Request.seq_id == bindparam("seq"))
_WAITING = select(func.count()).where(_OF_TENANT, col(Request.answered).is_(None))
_OPEN = _columns(Work).where(col(Request.open), col(Request.number) > bindparam("after")).order_by(Request.number)
_ANSWER = _columns(Answer).where(_WITH_ID, _OF_TENANT)
_TENSORS = select(Request.tensors).where(_WITH_ID)
_UPDATE = update(Request).where(col(Request.id) == bindparam("key"))
_FIRST_ANSWER = _UPDATE.where(col(Request.answered).is_(None))
_STILL_OPEN = select(Request.id).where(col(Request.open), col(Request.id).in_(bindparam("ids", expanding=True)))


def pack(arrays: Arrays) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def unpack(data: bytes | None) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(data) if data else {}


def sent_before(session: Session, owner: str, seq_id: int, kind: str) -> str | None:
    """Detects a retry: returns the id of the earlier request with this owner and `seq_id`, or None."""
    found = session.connection().execute(_SENT, {"owner": owner, "seq": seq_id}).first()
    if found is not None and found[1] != kind:
        raise TxError(f"seq_id {seq_id} of {owner} was already used for {found[1]}")
    return None if found is None else found[0]


def submit(session: Session, request: Request, depth: int) -> str:
    if session.connection().execute(_WAITING, {"tenant": request.tenant}).scalar_one() >= depth:
        raise Busy(f"this key has {depth} unanswered requests, which is the server's max_queue_depth")
    session.add(request)
    return request.id


def open_after(session: Session, number: int) -> list[Work]:
    return [Work(*row) for row in session.connection().execute(_OPEN, {"after": number})]


def still_open(session: Session, ids: Collection[str]) -> set[str]:
    return set(session.connection().execute(_STILL_OPEN, {"ids": list(ids)}).scalars())


def succeeded(session: Session, owner: str, seq_id: int) -> bool:
    result = session.exec(select(Request.result).where(Request.owner == owner, Request.seq_id == seq_id)).first()
    return result is not None and "error" not in result


def count_waiting(session: Session) -> int:
    return session.exec(select(func.count()).where(col(Request.answered).is_(None))).one()


def answer_to(session: Session, tenant: str, request_id: str) -> Answer | None:
    found = session.connection().execute(_ANSWER, {"key": request_id, "tenant": tenant}).first()
    return None if found is None else Answer(*found)


def tensors_of(session: Session, work: Work) -> dict[str, np.ndarray]:
    return unpack(session.connection().execute(_TENSORS, {"key": work.id}).scalar())


def answer(session: Session, work: Work, result: dict[str, Any], tensors: Arrays, *, close: bool) -> bool:
    """Stores a request's answer, and with `close` closes the request.

    If it was answered before, or cancelled meanwhile, that answer stands, and this returns False.
    """
    execute, closing = session.connection().execute, {"open": False, "tensors": None} if close else {}
    values = {"answered": time.time(), "result": result, "result_tensors": pack(tensors) if tensors else None}
    first = bool(execute(_FIRST_ANSWER, {"key": work.id, **values, **closing}).rowcount)
    if close and not first:
        execute(_UPDATE, {"key": work.id, **closing})
    return first


def close_through(session: Session, run_id: str, seq_id: int) -> None:
    settled = (col(Request.owner) == run_id, col(Request.seq_id) <= seq_id, col(Request.open))
    session.connection().execute(update(Request).where(*settled).values(open=False, tensors=None))


def fail(session: Session, work: Work, result: dict[str, Any]) -> bool:
    if work.answered is not None or work.kind == "load_weights":
        # Its client was told that this had worked, or has no weights at all. Going on would train the wrong thing.
        run = session.get_one(Run, work.owner)
        run.error = (
            run.error or f"its {work.kind} with seq_id {work.seq_id} could not be carried out: {result['error']}"
        )
    return answer(session, work, result, {}, close=True)


def abandon(session: Session, reason: str, *conditions: Any) -> list[Work]:
    """Fails the unanswered requests that meet the conditions, since nobody waits for them, and returns them.

    Their tensors are dropped. The engine skips a sample that has none, and stops one that it has begun.
    """
    waiting = update(Request).where(*conditions, col(Request.answered).is_(None))
    result = {"error": reason, "category": "user"}
    waiting = waiting.values(open=False, tensors=None, answered=time.time(), result=result)
    rows = session.connection().execute(waiting.returning(*(getattr(Request, name) for name in Work._fields)))
    return [Work(*row) for row in rows]


def count_crash(session: Session, ids: Collection[str]) -> None:
    session.connection().execute(update(Request).where(col(Request.id).in_(ids)).values(crashes=Request.crashes + 1))
