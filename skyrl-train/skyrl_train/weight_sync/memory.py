"""The sync within one process."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class MemorySync:
    """The engine copies the learner's live tensors."""

    learner: Any
    engine: Any

    async def publish(self, version: int) -> dict[str, float]:
        started, weights = time.perf_counter(), _Counted(self.learner.weights())
        await self.engine.update_weights(weights, version)
        return {"sync/bytes": weights.bytes_read, "sync/seconds": time.perf_counter() - started}


class _Counted(Mapping[str, Tensor]):
    """A weight may be merged or gathered each time that it is read, so it is measured as the engine reads it."""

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
