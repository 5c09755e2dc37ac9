"""The `WeightSync` interface, and the learner's side of it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

type Message = dict[str, Any]  # JSON
type Send = Callable[[Message], Message]  # blocks while every rank's `Sender` carries out an order; rank 0 answers


class WeightSync(Protocol):
    async def publish(self, version: int) -> dict[str, float]:
        """Every request that starts after this uses the learner's present weights. Returns metrics."""
        ...


class Source(Protocol):
    """What a rank's learner offers. On several ranks each read is a collective, so all ranks must make it."""

    def weights(self) -> Mapping[str, Tensor]: ...

    def export_adapter(self, folder: Path) -> None: ...
