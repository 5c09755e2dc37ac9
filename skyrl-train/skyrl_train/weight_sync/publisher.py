"""Gets new weights to engines in other processes.

Through a shared folder, the engines go on sampling while it is written. From memory to memory, the weights go a
bucket at a time.
"""

import asyncio
import contextlib
import json
import math
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from skyrl_train.compute import compute
from skyrl_train.error import ConfigError, Error
from skyrl_train.weight_sync.base import Files, Fleet, Message, Receiver, Send
from skyrl_train.weight_sync.check import Digests, Held, SyncCheck, adapter_digests
from skyrl_train.weight_sync.sender import ANSWER_SECONDS

LAG_SECONDS, LAG_FACTOR = 20.0, 4  # an engine may take so much longer over a broadcast than the fastest


@dataclass(frozen=True)
class Route:
    send: Send
    fleet: Fleet
    folder: Path  # scratch space that the learners and the engines see
    dtype: str
    tied: bool
    bucket_bytes: int
    checked: bool
    like_files_of: str | None = None  # the model whose files name the weights for these engines

    @property
    def reading(self) -> Message:
        return {name: getattr(self, name) for name in ("dtype", "tied", "bucket_bytes", "like_files_of")}

    async def order(self, do: str, **arguments: Any) -> Message:
        return await compute(self.send, {"do": do, **arguments})


class Publisher(ABC):
    def __init__(self, route: Route) -> None:
        self._route, self._fleet, self._check = route, route.fleet, SyncCheck()

    async def publish(self, version: int) -> dict[str, float]:
        """Sends the weights to every engine, and returns metrics. `sync/bytes` is what one engine was sent."""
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


class _FileSync(Publisher):
    def __init__(self, route: Route) -> None:
        super().__init__(route)
        self._written: list[Path] = []

    async def _hand_over(self, version: int, kind: Files, order: str, **arguments: Any) -> int:
        # Never a name twice: an engine, or a network file system, may remember what it held.
        folder = self._route.folder / f"version-{version}-{uuid.uuid4().hex[:8]}"
        self._written.append(folder)
        size = (await self._route.order(order, folder=str(folder), **arguments))["bytes"]

        async def load(engine: Receiver) -> None:
            await engine.begin_update()
            await engine.load_files(kind, folder)

        await self._fleet.each(load)
        while len(self._written) > 1:  # the newest stays, since an engine may read an adapter again
            await asyncio.to_thread(shutil.rmtree, self._written.pop(0), ignore_errors=True)
        return size


class DiskSync(_FileSync):
    async def _deliver(self, version: int) -> int:
        await self._fleet.readmit()
        return await self._hand_over(version, "full", "write", reading=self._route.reading)


class AdapterSync(_FileSync):
    async def _deliver(self, version: int) -> int:
        await self._fleet.readmit()
        return await self._hand_over(version, "adapter", "write_adapter")

    async def _sent(self) -> Digests:
        return await asyncio.to_thread(adapter_digests, self._written[-1])


class DeltaSync(_FileSync):
    """Sends only what changed since the last sync.

    The first sync and every `interval`-th after it have the whole weights.
    """

    def __init__(self, route: Route, interval: int) -> None:
        super().__init__(route)
        self._interval, self._since_snapshot = interval, 0

    async def _deliver(self, version: int) -> int:
        count, self._since_snapshot = self._since_snapshot, 0  # after a failure, a snapshot
        if count == 0:
            await self._fleet.readmit()
        options = {"reading": self._route.reading, "as_delta": count > 0, "remember": True}
        size = await self._hand_over(version, "delta" if count else "full", "write", **options)
        self._since_snapshot = (count + 1) % self._interval
        return size


class _StreamSync(Publisher):
    async def _deliver(self, version: int) -> int:
        await self._fleet.readmit()
        await self._fleet.each(lambda engine: engine.begin_update())
        await self._prepare()
        await self._route.order("open", reading=self._route.reading)
        size = 0
        while (ready := await self._route.order("next"))["bucket"]["names"]:
            await self._pass_on(ready["bucket"])
            size += ready["bytes"]
        return size

    async def _prepare(self) -> None:
        """Sets up the transfer, once the engines await the weights."""

    @abstractmethod
    async def _pass_on(self, bucket: Message) -> None: ...


class BroadcastSync(_StreamSync):
    def __init__(self, route: Route, backend: str, engine_ranks: int, timeout: float) -> None:
        super().__init__(route)
        self._settings = {"backend": backend, "size": 1 + engine_ranks, "timeout": timeout}
        self._groups: dict[Receiver, Message] = {}

    async def close(self) -> None:
        for engine, group in self._groups.items():
            with contextlib.suppress(Error):
                await engine.leave(group)

    async def _deliver(self, version: int) -> int:
        if lost := [engine for engine in self._groups if engine not in self._fleet.receivers]:
            await self._route.order("leave", groups=[self._groups.pop(engine)["name"] for engine in lost])
        return await super()._deliver(version)

    async def _prepare(self) -> None:
        new = [engine for engine in self._fleet.receivers if engine not in self._groups]
        for engine in new:
            peer = urlsplit(engine.url).hostname
            self._groups[engine] = await self._route.order("listen", peer=peer, **self._settings)
        if new:
            await self._on_both_sides("connect", new, lambda engine: engine.join(self._groups[engine]))

    async def _pass_on(self, bucket: Message) -> None:
        engines = list(self._fleet.receivers)
        await self._on_both_sides("broadcast", engines, lambda engine: engine.receive(self._groups[engine], bucket))

    async def _on_both_sides(
        self, order: str, engines: list[Receiver], step: Callable[[Receiver], Awaitable[None]]
    ) -> None:
        """Has the learner carry out an order while the engines take their step.

        An engine whose machine is gone closes no socket. It is dropped once it is far behind the first that was done.
        """
        started, seconds = time.monotonic(), dict[Receiver, float]()

        async def engines_side(engine: Receiver) -> None:
            if engine in engines:
                await step(engine)
                seconds[engine] = time.monotonic() - started

        by_name = {self._groups[engine]["name"]: engine for engine in engines}
        receiving, pending = asyncio.ensure_future(self._fleet.each(engines_side)), [*by_name]
        try:
            while pending or not receiving.done():
                if pending:
                    answer, order = await self._route.order(order, groups=pending), "wait"
                    for name, why in answer["failed"].items():
                        self._fleet.drop(by_name[name], f"the learner could not reach it: {why}")
                    pending = answer["pending"]
                else:
                    await asyncio.wait([receiving], timeout=ANSWER_SECONDS)
                limit = LAG_SECONDS + LAG_FACTOR * min(seconds.values(), default=math.inf)
                for engine in set(engines) - seconds.keys() if time.monotonic() - started > limit else ():
                    self._fleet.drop(engine, f"it took over {limit:.0f} s for weights that other engines have")
                if lost := [name for name in pending if by_name[name] not in self._fleet.receivers]:
                    await self._route.order("leave", groups=[self._groups.pop(by_name[name])["name"] for name in lost])
                    pending = [name for name in pending if name not in lost]
            await receiving
        finally:
            receiving.cancel()


class IpcSync(_StreamSync):
    """Lets the engines copy the weights from the learner's GPU memory, by CUDA IPC.

    The engines' GPUs, in order, are those of the learner's first ranks.
    """

    def __init__(self, route: Route, engines: int, engine_ranks: int) -> None:
        super().__init__(route)
        self._ranks, self._each = engines * engine_ranks, engine_ranks

    async def _pass_on(self, bucket: Message) -> None:
        # A new folder each time, since a network file system may answer with what a name held before.
        folder = self._route.folder / f"handles-{uuid.uuid4().hex}"
        await self._route.order("share", folder=str(folder), ranks=self._ranks)
        try:
            shared = [json.loads((folder / f"{rank}.json").read_bytes()) for rank in range(self._ranks)]
        except OSError as error:
            raise ConfigError(f"a sync by ipc needs a rank of the learner on each engine's GPU: {error}") from error
        shutil.rmtree(folder, ignore_errors=True)

        def open_handles(engine: Receiver) -> Awaitable[None]:
            first = self._fleet.place_of(engine) * self._each
            return engine.open_handles(bucket, shared[first : first + self._each])

        await self._fleet.each(open_handles)
