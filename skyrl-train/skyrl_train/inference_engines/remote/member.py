"""One engine as the router sees it: whether it may be used, and what it is doing."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from skyrl_train.error import Error
from skyrl_train.inference_engines.remote.client import Client
from skyrl_train.inference_engines.remote.connection import EngineFault

logger = logging.getLogger(__name__)

WATCH_SECONDS = 2.0

type Ended = Callable[[], str | None]  # how its process ended, if we launched it and it has


class Member:
    def __init__(self, client: Client, ended: Ended, connections: int) -> None:
        self.client, self.ended = client, ended
        self.lost: str | None = None  # why
        self.current = True  # whether it has had the last sync
        self.load = 0  # requests, sent or waiting to be
        self.connections = asyncio.Semaphore(connections)
        self._calls: set[asyncio.Future[Any]] = set()
        self._watcher: asyncio.Task[None] | None = None

    @property
    def usable(self) -> bool:
        return self.lost is None and self.current

    def drop(self, why: str) -> None:
        if self.lost is None:
            self.lost, self.current = f"{self.client.url}: {self.ended() or why}", False
            logger.warning("lost the engine at %s", self.lost)
        for call in self._calls:
            call.cancel()

    async def watched[Result](self, work: Awaitable[Result]) -> Result:
        """Raises `EngineFault` as soon as the engine is lost: one that hangs, or vanishes, closes no socket."""
        self._calls.add(call := asyncio.ensure_future(work))
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            return await call
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            raise EngineFault("was lost") from None
        finally:
            self._calls.discard(call)

    async def probe(self) -> None:
        """Drops it unless it answers."""
        try:
            await self.client.ping()
        except Error as error:
            self.drop(str(error))

    async def _watch(self) -> None:
        while self._calls:
            await asyncio.sleep(WATCH_SECONDS)
            if self._calls:
                await self.probe()
