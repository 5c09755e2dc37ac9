"""The routes that change the weights, and put the engine to sleep."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from fastapi import APIRouter, Request
from pydantic import Field

from skyrl_train.error import Error
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.inference_engines.server.held_weights import HeldWeights
from skyrl_train.inference_engines.server.requests import Body, read_as
from skyrl_train.weight_sync.base import Files
from skyrl_train.weight_sync.group import BroadcastGroup, address_toward
from skyrl_train.weight_sync.handles import open_shared
from skyrl_train.weight_sync.layout import dtype_name

type Answer = dict[str, Any]


class _Version(Body):
    version: Annotated[int, Field(ge=0)]


class _Files(Body):
    path: Path
    kind: Files = "full"


class _Update(_Files, _Version):
    """Both at once."""


class _Card(Body):
    host: str
    port: Annotated[int, Field(ge=1, lt=2**16)]
    name: str
    size: Literal[2]
    backend: Literal["gloo", "nccl"]
    timeout: Annotated[float, Field(gt=0, le=10**6)]


class _Bucket(Body):
    names: list[str]
    dtypes: list[Literal["float32", "bfloat16"]]
    shapes: list[list[int]]


class _Shared(_Bucket):
    shared: dict[str, Any]


class WeightRoutes:
    """Serves the routes that change the weights. One call is served at a time."""

    def __init__(self, engine: NativeEngine, weights: HeldWeights) -> None:
        self._engine, self._weights = engine, weights
        self._group: BroadcastGroup | None = None
        self._turn = asyncio.Lock()
        self.router = APIRouter()
        for route in (self.update_weights, self.sleep, self.wake_up, self.reset_prefix_cache):
            self.router.post(f"/{route.__name__}")(route)
        for step in (self.begin, self.files, self.join, self.leave, self.broadcast, self.ipc, self.commit):
            self.router.post(f"/weights/{step.__name__}")(step)
        self.router.get("/weights/digests")(self.digests)

    async def update_weights(self, request: Request) -> Answer:
        asked = await read_as(_Update, request)
        async with self._turn:
            await asyncio.to_thread(self._weights.stage_files, asked.kind, asked.path)
            await self._weights.commit(asked.version)
        return {"version": asked.version}

    async def sleep(self) -> Answer:
        async with self._turn:
            await self._weights.sleep()
        return {}

    async def wake_up(self) -> Answer:
        async with self._turn:
            await self._weights.wake()
        return {}

    async def reset_prefix_cache(self) -> Answer:
        await self._engine.reset_prefix_cache()
        return {}

    async def begin(self) -> Answer:
        return await self._in_turn(self._weights.begin)

    async def files(self, request: Request) -> Answer:
        asked = await read_as(_Files, request)
        return await self._in_turn(lambda: self._weights.stage_files(asked.kind, asked.path))

    async def join(self, request: Request) -> Answer:
        card = await read_as(_Card, request)
        return await self._in_turn(lambda: self._join(card))

    async def leave(self) -> Answer:
        return await self._in_turn(self._leave)

    async def broadcast(self, request: Request) -> Answer:
        bucket = await read_as(_Bucket, request)
        return await self._in_turn(lambda: self._receive(bucket))

    async def ipc(self, request: Request) -> Answer:
        bucket = await read_as(_Shared, request)
        return await self._in_turn(lambda: self._copy_shared(bucket))

    async def commit(self, request: Request) -> Answer:
        version = (await read_as(_Version, request)).version
        async with self._turn:
            await self._weights.commit(version)
        return {"version": version}

    async def digests(self) -> Answer:
        async with self._turn:
            return {"dtype": dtype_name(self._engine.dtype), **await self._weights.digests()}

    async def _in_turn(self, work: Callable[[], None]) -> Answer:
        async with self._turn:
            try:
                await asyncio.to_thread(work)
            except (RuntimeError, OSError, ValueError, LookupError) as error:
                raise Error(f"the weights did not arrive: {error}") from error
        return {}

    def _join(self, card: _Card) -> None:
        self._leave()
        if card.backend == "nccl" and not torch.cuda.is_available():
            raise Error("the learner broadcasts from a GPU, and this engine has none")
        group = BroadcastGroup(card.model_dump(), 1, address_toward(card.host)[1])
        group.connect()
        self._group = group

    def _leave(self) -> None:
        if self._group is not None:
            self._group.close()
        self._group = None

    def _receive(self, bucket: _Bucket) -> None:
        if (group := self._group) is None:
            raise Error("the engine is in no group; POST /weights/join")
        try:
            self._check(bucket)
            tensors = [
                torch.empty(shape, dtype=getattr(torch, dtype), device=group.device)
                for dtype, shape in zip(bucket.dtypes, bucket.shapes, strict=True)
            ]
            group.wait(group.start(tensors))
        except Exception:
            self._leave()  # which tells the learner
            raise
        self._weights.stage(zip(bucket.names, tensors, strict=True))

    def _copy_shared(self, bucket: _Shared) -> None:
        self._check(bucket)
        gpu = str(torch.cuda.get_device_properties().uuid) if torch.cuda.is_available() else None
        if gpu is None or gpu != bucket.shared.get("gpu"):
            raise Error("the learner shares memory of a GPU that is not this engine's")
        self._weights.stage(zip(bucket.names, open_shared(bucket.model_dump(), bucket.shared), strict=True))

    def _check(self, bucket: _Bucket) -> None:
        """Refuses a bucket with a wrong name or shape, before any memory is taken."""
        if len(set(bucket.names)) < len(bucket.names):
            raise Error("a bucket names a weight twice")
        for name, shape in zip(bucket.names, bucket.shapes, strict=True):
            self._weights.check(name, shape)
