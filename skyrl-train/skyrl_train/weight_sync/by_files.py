"""Syncs through a shared folder. The engines go on sampling while it is written."""

import asyncio
import shutil
import uuid
from pathlib import Path
from typing import Any

from skyrl_train.weight_sync.base import Files, Receiver
from skyrl_train.weight_sync.check import Digests, adapter_digests
from skyrl_train.weight_sync.publisher import Publisher, Route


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
    """The first sync and every `interval`-th after it have the whole weights."""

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
