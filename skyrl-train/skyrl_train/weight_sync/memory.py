"""The sync within one process."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from skyrl_train.compute import compute
from skyrl_train.weight_sync.check import Held, SyncCheck, digests_of
from skyrl_train.weight_sync.layout import stored_weights

ENGINE = "the engine"


@dataclass(frozen=True)
class MemorySync:
    """Syncs within one process: the engine copies the learner's live tensors."""

    learner: Any
    engine: Any
    check: SyncCheck | None = None
    adapter_alone: bool = False  # the engine shares the learner's frozen weights

    async def publish(self, version: int) -> dict[str, float]:
        read = self.learner.trained_weights if self.adapter_alone else self.learner.weights
        started, weights = time.perf_counter(), _Counted(read())
        await self.engine.update_weights(weights, version)
        metrics = {"sync/bytes": weights.bytes_read, "sync/seconds": time.perf_counter() - started}
        if self.check is not None and self.check.due([ENGINE]):
            sent = await compute(digests_of, stored_weights(read(), tied=False), self.engine.dtype)
            self.check.verify(ENGINE, version, sent, Held(await self.engine.digests(), like_ours=True))
        return metrics


class _Counted(Mapping[str, Tensor]):
    """Counts the bytes of the weights that are read.

    A weight may be merged or gathered each time that it is read, so it is measured as the engine reads it.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights, self.bytes_read = weights, 0

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._weights[name]
        self.bytes_read += tensor.nbytes
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
