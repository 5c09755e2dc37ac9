"""What the syncs to engines in other processes have in common."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skyrl_train.compute import compute
from skyrl_train.weight_sync.base import Fleet, Message, Send


@dataclass(frozen=True)
class Route:
    send: Send
    fleet: Fleet
    folder: Path  # scratch space that the learners and the engines see
    dtype: str
    tied: bool
    bucket_bytes: int

    @property
    def reading(self) -> Message:
        return {"dtype": self.dtype, "tied": self.tied, "bucket_bytes": self.bucket_bytes}

    async def order(self, do: str, **arguments: Any) -> Message:
        return await compute(self.send, {"do": do, **arguments})


class Publisher(ABC):
    def __init__(self, route: Route) -> None:
        self._route, self._fleet = route, route.fleet

    async def publish(self, version: int) -> dict[str, float]:
        """`sync/bytes` is what one engine was sent."""
        started = time.perf_counter()
        size = await self._deliver(version)
        await self._fleet.each(lambda engine: engine.finish_update(version))
        self._fleet.published(version)
        return {"sync/bytes": size, "sync/seconds": time.perf_counter() - started}

    async def close(self) -> None:  # noqa: B027
        """Frees what the engines hold for it."""

    @abstractmethod
    async def _deliver(self, version: int) -> int:
        """Begins each engine's update, gets the weights there, and returns their bytes."""
