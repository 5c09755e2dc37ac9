"""The `Method` interface."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from skyrl_train.dataset.order import Cursor
from skyrl_train.tracking.record import Entry


@dataclass(frozen=True)
class Batch[Item]:
    items: list[Item]
    cursor: Cursor  # after these rows
    entry: Entry


class Method[Item](Protocol):
    """Only `update` and `load` change what `save` writes, so the rest can be cancelled at any moment."""

    @property
    def updates(self) -> int:
        """Optimizer steps so far. It tells whether an `update` that raised had changed anything."""
        ...

    def batches_left(self, cursor: Cursor, epochs: int) -> int: ...

    async def collect(self, cursor: Cursor, step: int) -> Batch[Item]:
        """It may start work for later steps, which goes on until `close`."""
        ...

    def waits_for(self) -> str:
        """What holds `collect` up."""
        ...

    def update(self, batch: Batch[Item], step: int, last_step: int) -> dict[str, float]: ...

    async def publish(self, version: int) -> dict[str, float]:
        """Makes the current weights the ones that `collect` and `evaluate` use. Returns metrics."""
        ...

    async def evaluate(self, step: int) -> Entry: ...

    async def close(self) -> None:
        """Ends all work in flight, within seconds. Saving and exporting still work after it."""
        ...

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None: ...
