"""The server state that every route is given, and the checks that a tenant owns what it asks for."""

import asyncio
import contextlib
import functools
import time
from dataclasses import dataclass
from typing import Annotated, Any

import fastapi
from sqlmodel import Session
from starlette.concurrency import run_in_threadpool

from tx.checkpoints.storage import Storage
from tx.error import Gone, NotFound, TxError
from tx.models.architecture import Architecture
from tx.settings import Settings
from tx.tinker.api.supervisor import Supervisor
from tx.tinker.store import queue
from tx.tinker.store.database import Database
from tx.tinker.store.queue import Answer
from tx.tinker.store.tables import ClientSession, Run, SamplingSession

_NOUNS = {ClientSession: "session", Run: "run", SamplingSession: "sampling session"}


@dataclass(frozen=True)
class Service:
    settings: Settings
    architecture: Architecture
    database: Database
    storage: Storage
    engine: Supervisor
    signing_key: bytes

    @property
    def max_length(self) -> int:
        return self.settings.max_sequence_length or self.architecture.context

    @property
    def max_sample_length(self) -> int:
        return min(self.max_length, self.settings.sample_cache_tokens)

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.architecture.folder, trust_remote_code=False)

    def check_base_model(self, name: str | None) -> None:
        if name not in (None, self.settings.base_model):
            raise TxError(f"this server runs '{self.settings.base_model}', not {name!r}")

    async def answer_to(self, tenant: str, request_id: str, seconds: float) -> Answer | None:
        """Waits up to `seconds` for a request's answer. Returns None if it is not answered in that time."""
        deadline = time.monotonic() + seconds
        with self.engine.watch(request_id) as news:
            while (request := await run_in_threadpool(self._request, tenant, request_id)).answered is None:
                if time.monotonic() >= deadline:
                    return None
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), deadline - time.monotonic())
                news.clear()
        return request

    def _request(self, tenant: str, request_id: str) -> Answer:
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
