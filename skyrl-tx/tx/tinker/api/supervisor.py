"""Starts the engine, starts it again when it dies, and passes on what it says."""

import asyncio
import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy.exc import SQLAlchemyError

from tx.error import TxError
from tx.models.architecture import Architecture
from tx.settings import Settings
from tx.tinker.api.monitoring import ENGINE_RESTARTS, record_answer
from tx.tinker.store import queue
from tx.tinker.store.database import Database

logger = logging.getLogger(__name__)

# glibc maps and unmaps each large array, and the page faults cost more than the arithmetic. This keeps them,
# in huge pages where the kernel offers those.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Supervisor:
    def __init__(self, settings: Settings, models: Mapping[str, Architecture], database: Database) -> None:
        described = {name: architecture.model_dump(mode="json") for name, architecture in models.items()}
        orders = {"settings": settings.model_dump(mode="json"), "models": described}
        self._orders, self._database = json.dumps(orders).encode() + b"\n", database
        self._process: asyncio.subprocess.Process | None = None
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self.ready = False

    async def start(self) -> None:
        self._loop, pipe = asyncio.get_running_loop(), asyncio.subprocess.PIPE
        process = self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "tx.tinker.engine"),
            stdin=pipe,
            stdout=pipe,
            env=ALLOCATOR | dict(os.environ),
            start_new_session=True,  # Ctrl-C is ours to handle
            limit=2**24,
        )
        assert process.stdin is not None and process.stdout is not None
        process.stdin.write(self._orders)
        message = json.loads(await process.stdout.readline() or "{}")
        if not message.get("ready"):
            status = await process.wait()
            raise TxError(message.get("failed") or f"the engine exited with status {status} while it loaded the model")
        self.ready = True
        self._wake()

    async def supervise(self) -> None:
        while True:
            running = await self._listen()
            logger.warning("the engine died; starting another")
            ENGINE_RESTARTS.inc()
            with contextlib.suppress(SQLAlchemyError):  # without its database, the request was not the cause
                await asyncio.to_thread(self._blame, running)
            pause = 1
            while not self.ready:
                try:
                    await self.start()
                except (TxError, OSError) as error:
                    logger.error("%s; trying again in %d s", error, pause)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, 60)
            for request_id in self._watchers:  # it may have answered without living to say so
                self._notify(request_id)

    async def stop(self) -> None:
        if self._process is not None and self._process.returncode is None:
            self._process.kill()
            await self._process.wait()

    def wake(self, answered: Sequence[str] = ()) -> None:
        """Tells the engine that the queue has changed, and the watchers of `answered` too. Any thread may call it."""
        self._loop.call_soon_threadsafe(self._wake)
        for request_id in answered:
            self._loop.call_soon_threadsafe(self._notify, request_id)

    @contextlib.contextmanager
    def watch(self, request_id: str) -> Iterator[asyncio.Event]:
        """Yields an event that is set when the request may have been answered."""
        events, event = self._watchers.setdefault(request_id, set()), asyncio.Event()
        events.add(event)
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._watchers[request_id]

    def _wake(self) -> None:
        if self.ready and self._process is not None and (pipe := self._process.stdin) and not pipe.is_closing():
            pipe.write(b"!")

    def _notify(self, request_id: str) -> None:
        for event in self._watchers.get(request_id, ()):
            event.set()

    async def _listen(self) -> list[str]:
        """Handles the engine's messages until it dies, and returns the ids of the requests that it was running."""
        assert self._process is not None and self._process.stdout is not None
        running: list[str] = []
        while (line := await self._process.stdout.readline()).endswith(b"\n"):
            message = json.loads(line)
            running = message.get("running", running)
            if answered := message.get("answered"):
                record_answer(**answered)
                self._notify(answered["id"])
        self.ready = False
        await self._process.wait()
        return running

    def _blame(self, running: list[str]) -> None:
        with self._database.write() as session:
            queue.count_crash(session, running)
