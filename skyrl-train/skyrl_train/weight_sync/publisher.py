"""What the syncs to engines in other processes have in common."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skyrl_train.compute import compute
from skyrl_train.weight_sync.base import Fleet, Message, Receiver, Send
from skyrl_train.weight_sync.check import Digests, Held, SyncCheck


@dataclass(frozen=True)
class Route:
    send: Send
    fleet: Fleet
    folder: Path  # scratch space that the learners and the engines see
    dtype: str
    tied: bool
    bucket_bytes: int
    checked: bool

    @property
    def reading(self) -> Message:
        return {"dtype": self.dtype, "tied": self.tied, "bucket_bytes": self.bucket_bytes}

    async def order(self, do: str, **arguments: Any) -> Message:
        return await compute(self.send, {"do": do, **arguments})


class Publisher(ABC):
    def __init__(self, route: Route) -> None:
        self._route, self._fleet, self._check = route, route.fleet, SyncCheck()

    async def publish(self, version: int) -> dict[str, float]:
        """`sync/bytes` is what one engine was sent."""
        started = time.perf_counter()
        self._check.forget(keep=map(_name, self._fleet.receivers))
        size = await self._deliver(version)
        await self._fleet.each(lambda engine: engine.finish_update(version))
        seconds = time.perf_counter() - started
        await self.verify(version)
        self._fleet.published(version)
        return {"sync/bytes": size, "sync/seconds": seconds}

    async def verify(self, version: int) -> None:
        """Raises `TrainingError` if an engine that is due for a check holds other weights than the learner."""
        if not self._route.checked or not (due := self._check.due(map(_name, self._fleet.receivers))):
            return
        held: dict[str, Held] = {}

        async def ask(engine: Receiver) -> None:
            if _name(engine) in due:
                held[_name(engine)] = await engine.held()

        await self._fleet.each(ask)
        sent = await self._sent()
        for engine, answer in held.items():
            self._check.verify(engine, version, sent, answer)

    async def _sent(self) -> Digests:
        return (await self._route.order("digests", reading=self._route.reading))["digests"]

    async def close(self) -> None:  # noqa: B027
        """Frees what the engines hold for it."""

    @abstractmethod
    async def _deliver(self, version: int) -> int:
        """Begins each engine's update, gets the weights there, and returns their bytes."""


def _name(engine: Receiver) -> str:
    return f"the engine at {engine.url}"
