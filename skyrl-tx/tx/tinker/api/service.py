"""The server state that every route is given, and the checks that a tenant owns what it asks for."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Annotated, Any

import fastapi
from sqlmodel import Session
from starlette.concurrency import run_in_threadpool

from tx.checkpoints.storage import Storage
from tx.error import Gone, NotFound
from tx.settings import Settings
from tx.tinker.api.base_models import BaseModels
from tx.tinker.api.monitoring import record_answer
from tx.tinker.api.supervisor import Supervisor
from tx.tinker.store import queue
from tx.tinker.store.database import Database
from tx.tinker.store.queue import Answer
from tx.tinker.store.tables import ClientSession, Request, Run, SamplingSession

_NOUNS = {ClientSession: "session", Run: "run", SamplingSession: "sampling session"}


@dataclass(frozen=True)
class Service:
    settings: Settings
    models: BaseModels
    database: Database
    storage: Storage
    engine: Supervisor
    signing_key: bytes

    @property
    def chunk_bytes(self) -> int:
        """The payload above which the SDK is told to split a call into several requests."""
        return self.settings.max_request_bytes // 2

    def abandon(self, reason: str, *conditions: Any) -> None:
        """Fails the unanswered samples that meet the conditions, and has the engine stop them."""
        with self.database.write() as session:
            dropped = queue.abandon(session, reason, Request.kind == "sample", *conditions)
        for work in dropped:
            record_answer(work.id, work.tenant, work.base_model, work.kind, work.created, "cancelled", {})
        self.engine.wake([work.id for work in dropped])

    async def answer_to(self, tenant: str, request_id: str, seconds: float) -> Answer | None:
        """Waits up to `seconds` for a request's answer. Returns None if it is not answered in that time."""
        deadline = time.monotonic() + seconds
        with self.engine.watch(request_id) as news:
            while (request := await run_in_threadpool(self.request, tenant, request_id)).answered is None:
                if time.monotonic() >= deadline:
                    return None
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), deadline - time.monotonic())
                news.clear()
        return request

    def request(self, tenant: str, request_id: str) -> Answer:
        with self.database.read() as session:
            found = queue.answer_to(session, tenant, request_id)
        if found is None:
            raise NotFound(f"this key has no request {request_id}; answers are kept for a day")
        return found


def owned[Row: (ClientSession, Run, SamplingSession)](session: Session, table: type[Row], id: str, tenant: str) -> Row:
    row = session.get(table, id)
    if row is None or row.tenant != tenant:
        raise NotFound(f"this key has no {_NOUNS[table]} {id}")
    return row


def check_unfinished(session: Session, session_id: str, tenant: str) -> None:
    if owned(session, ClientSession, session_id, tenant).finished:
        raise Gone(f"the session {session_id} has finished; load a checkpoint in a new one")


async def _service(request: fastapi.Request) -> Service:
    return request.app.state.service


async def _tenant(request: fastapi.Request) -> str:
    return request.state.tenant


Server = Annotated[Service, fastapi.Depends(_service)]
Tenant = Annotated[str, fastapi.Depends(_tenant)]
