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
from tx.tinker.store.tables import Request, Run, SamplingSession

type Arrays = Mapping[str, np.ndarray]


class Work(NamedTuple):
    """An open request, without its tensors."""

    number: int
    id: str
    tenant: str
    owner: str
    seq_id: int
    kind: str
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


def answer_to(session: Session, tenant: str, request_id: str) -> Answer | None:
    found = session.connection().execute(_ANSWER, {"key": request_id, "tenant": tenant}).first()
    return None if found is None else Answer(*found)


def tensors_of(session: Session, work: Work) -> dict[str, np.ndarray]:
    return unpack(session.connection().execute(_TENSORS, {"key": work.id}).scalar_one())


def answer(session: Session, work: Work, result: dict[str, Any], tensors: Arrays, *, close: bool) -> None:
    """Stores a request's answer, and with `close` closes the request. If it was answered before, that answer stands."""
    values: dict[str, Any] = {"open": False, "tensors": None} if close else {}
    if work.answered is None:
        values |= {"answered": time.time(), "result": result, "result_tensors": pack(tensors) if tensors else None}
    if values:
        session.connection().execute(_UPDATE, {"key": work.id, **values})


def close_through(session: Session, run_id: str, seq_id: int) -> None:
    settled = (col(Request.owner) == run_id, col(Request.seq_id) <= seq_id, col(Request.open))
    session.connection().execute(update(Request).where(*settled).values(open=False, tensors=None))


def fail(session: Session, work: Work, message: str, category: str) -> None:
    answer(session, work, {"error": message, "category": category}, {}, close=True)
    if work.answered is not None or work.kind == "load_weights":
        # Its client was told that this had worked, or has no weights at all. Going on would train the wrong thing.
        run = session.get_one(Run, work.owner)
        run.error = run.error or f"its {work.kind} with seq_id {work.seq_id} could not be carried out: {message}"


def abandon_samples(session: Session, session_id: str) -> None:
    """Fails a finished session's unanswered sampling requests, since nobody waits for them.

    Their tensors are dropped, and the engine skips a request that has none.
    """
    samplers = select(SamplingSession.id).where(SamplingSession.session_id == session_id)
    waiting = update(Request).where(col(Request.owner).in_(samplers), col(Request.answered).is_(None))
    result = {"error": "its session finished", "category": "user"}
    session.connection().execute(waiting.values(open=False, tensors=None, answered=time.time(), result=result))


def count_crash(session: Session, ids: Collection[str]) -> None:
    session.connection().execute(update(Request).where(col(Request.id).in_(ids)).values(crashes=Request.crashes + 1))
