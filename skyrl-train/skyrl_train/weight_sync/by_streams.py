"""Syncs from memory to memory, a bucket at a time."""

import asyncio
import contextlib
import json
import shutil
import uuid
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from skyrl_train.error import ConfigError, Error
from skyrl_train.weight_sync.base import Message, Receiver
from skyrl_train.weight_sync.publisher import Publisher, Route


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
        """Once the engines await the weights."""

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
        async def engines_side(engine: Receiver) -> None:
            if engine in engines:
                await step(engine)

        by_name = {self._groups[engine]["name"]: engine for engine in engines}
        receiving = asyncio.ensure_future(self._fleet.each(engines_side))
        try:
            for name, why in (await self._route.order(order, groups=list(by_name)))["failed"].items():
                self._fleet.drop(by_name[name], f"the learner's {order} failed: {why}")
            await receiving
        finally:
            receiving.cancel()


class IpcSync(_StreamSync):
    """The engines' GPUs, in order, are those of the learner's first ranks."""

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
