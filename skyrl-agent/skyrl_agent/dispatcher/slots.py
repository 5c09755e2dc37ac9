"""A semaphore with priorities."""

import asyncio
import contextlib
import heapq
import itertools
from collections.abc import AsyncIterator


class Slots:
    """Limits how many tasks hold a resource at once, and serves the waiting ones by priority.

    Unlike `asyncio.Semaphore` it is tied to no event loop, so a runner can serve one `asyncio.run` after another.
    """

    def __init__(self, count: int) -> None:
        self._free, self._arrivals = count, itertools.count()
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []

    @contextlib.asynccontextmanager
    async def held(self, rank: int = 0) -> AsyncIterator[None]:
        """Holds a slot for the length of the block.

        The lowest `rank` is served first, and among equals the earliest.
        """
        await self._take(rank)
        try:
            yield
        finally:
            self._give()

    async def _take(self, rank: int) -> None:
        if self._free:
            self._free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._arrivals), turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # its turn had come
                self._give()
            raise

    def _give(self) -> None:
        while self._waiting:
            if not (turn := heapq.heappop(self._waiting)[2]).done():
                turn.set_result(None)
                return
        self._free += 1
