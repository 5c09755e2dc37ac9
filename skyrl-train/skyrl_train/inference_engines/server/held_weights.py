"""The server's copy of the weights, on the host: what a delta applies to, and what the engine wakes from."""

import asyncio
import functools
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from skyrl_train.error import Error
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.models.anatomy import text_weights, trains_tower
from skyrl_train.models.loading import load_policy, skeleton
from skyrl_train.models.lora import MergedWeights
from skyrl_train.models.source import ModelSource
from skyrl_train.weight_sync import delta
from skyrl_train.weight_sync.base import Files
from skyrl_train.weight_sync.check import Digests, adapter_digests, digests_of
from skyrl_train.weight_sync.files import merge_adapter, read_tensors
from skyrl_train.weight_sync.layout import HEAD, Bucket, ModuleWeights, as_stored, buckets, stored_weights, tied_to

_LOADING = threading.Lock()  # transformers patches its own classes while it loads a model


class HeldWeights:
    """Holds the server's weights, and updates the engine from them.

    New weights are staged while the engine samples, and take effect all at once or not at all.

    Staging blocks, and is for any thread but the compute thread.
    """

    def __init__(self, engine: NativeEngine, model: ModelSource, dtype: torch.dtype) -> None:
        self._engine, self._model, self._dtype = engine, model, dtype
        self._skeleton = skeleton(model.config)
        self._tied = tied_to(self._skeleton) is not None
        self._like = dict(stored_weights(text_weights(self._skeleton), self._tied))
        self._shapes = {name: like.shape for name, like in self._like.items()}
        self._held: Bucket = {}
        self._staged: Bucket = {}
        self._adapter: Digests = {}  # of the one that is merged into the held weights
        self._staged_adapter: Digests = {}
        self.version, self.asleep = 0, False

    async def start(self) -> None:
        """Loads the model's own weights, as version 0."""
        await asyncio.to_thread(lambda: self._stage_cast(self._own_weights()))
        await self.commit(0)

    def begin(self) -> None:
        self._staged, self._staged_adapter = {}, {}

    def stage_files(self, kind: Files, folder: Path) -> None:
        self.begin()
        if kind == "full":
            self.stage(read_tensors(folder, "model"))
        elif kind == "adapter":
            self._stage_cast(self._base)
            self.stage(merge_adapter(self._base, folder, self._dtype).items())
            self._staged_adapter = adapter_digests(folder)
        else:
            for name, change in read_tensors(folder, "delta"):
                self.check(name)
                self._staged[name] = delta.apply(self._held[name], change, name)

    def stage(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for given, tensor in tensors:
            for name, part in () if self._tied and given == HEAD else as_stored(given, tensor):
                self.check(name, part.shape)
                if part.dtype not in (self._like[name].dtype, torch.bfloat16, torch.float16):
                    raise Error(f"{name} is of {part.dtype}, which the engine cannot compute with")
                self._staged[name] = part.cpu()

    def check(self, name: str, shape: Sequence[int] | None = None) -> None:
        if name not in self._shapes:
            raise Error(f"{self._model.path} has no weight {name[:200]}")
        if shape is not None and tuple(shape) != self._shapes[name]:
            raise Error(f"{name} has the shape {list(shape)}, and {list(self._shapes[name])} in {self._model.path}")

    async def commit(self, version: int) -> None:
        if missing := self._shapes.keys() - self._staged.keys():
            raise Error(f"the update lacks {len(missing)} of the weights, such as {min(missing)}")
        self._held, self._staged, self.version = self._staged, {}, version
        self._adapter, self._staged_adapter = self._staged_adapter, {}
        await self.wake()

    async def digests(self) -> dict[str, Digests]:
        """The digests of the engine's `weights`, and of the `adapter` if they are the base's with one merged in.

        A merge rounds differently on each machine, so only this one can tell whether the engine has its result.
        """
        weights = await self._engine.digests()
        merged = await asyncio.to_thread(digests_of, self._held.items(), self._dtype) if self._adapter else {}
        return {"weights": weights, "adapter": self._adapter if merged.items() <= weights.items() else {}}

    async def wake(self) -> None:
        await self._engine.update_weights(ModuleWeights(self._held, self._skeleton), self.version)
        self.asleep = False

    async def sleep(self) -> None:
        self.asleep = True
        await self._engine.sleep()
        torch.cuda.empty_cache()  # or no other process could have the memory

    @functools.cached_property
    def _base(self) -> Bucket:
        return self._own_weights()

    def _own_weights(self) -> Bucket:
        with _LOADING:
            model = load_policy(self._model.weights_path, torch.device("cpu"), tower=trains_tower(self._model.config))
        return dict(stored_weights(MergedWeights(model), self._tied))

    def _stage_cast(self, weights: Bucket) -> None:
        for bucket in buckets(weights.items(), self._dtype, 0):
            self.stage(bucket.items())
