"""Defines what the loop needs of a training method, and the metrics and the optimizer step that all methods share."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from skyrl_train.checkpoints.store import Writes
from skyrl_train.dataset.order import Cursor
from skyrl_train.error import TrainingError
from skyrl_train.learners.base import ForwardOutput, Trainable
from skyrl_train.tracking.record import Entry

logger = logging.getLogger(__name__)

MAX_SKIPPED = 5  # in a row
CHUNK_TOKENS = 2**17


@dataclass(frozen=True)
class Batch[Item]:
    items: list[Item]
    cursor: Cursor  # after these rows
    entry: Entry


class Method[Item](Protocol):
    """A way to train, as the loop drives it.

    Only `update` and `load` change what `save` writes, so the rest can be cancelled at any moment.
    """

    @property
    def updates(self) -> int:
        """Optimizer steps so far. It tells whether an `update` that raised had changed anything."""
        ...

    def batches_left(self, cursor: Cursor, epochs: int) -> int: ...

    async def collect(self, cursor: Cursor, step: int) -> Batch[Item]:
        """Gets the batch for a step. It may start work for later steps, which goes on until `close`."""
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

    def save(self, folder: Path, *, background: bool = False) -> Writes:
        """Writes the present state. In the `background`, training may go on before the writes are done."""
        ...

    def load(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None: ...


def in_chunks(*columns: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Joins the like parts of some columns a few at a time. Arithmetic on a whole large batch would miss the cache."""
    first, tokens = 0, 0
    for at, part in enumerate(columns[0], 1):
        tokens += len(part)
        if tokens >= CHUNK_TOKENS or tokens and at == len(columns[0]):
            yield [torch.cat([*column[first:at]]) for column in columns]
            first, tokens = at, 0


class StepMetrics:
    def __init__(self) -> None:
        self._noted: dict[str, list[float]] = defaultdict(list)
        self._counts = Counter[str]()
        self._computed = self._flops = 0

    def count(self, result: ForwardOutput) -> ForwardOutput:
        self._computed, self._flops = self._computed + result.computed, self._flops + result.flops
        return result

    def note(self, key: str, value: float | None) -> None:
        """Records a metric. One that is noted at several updates is logged as their mean."""
        if value is not None:
            self._noted[key].append(value)

    def add(self, key: str) -> None:
        self._counts[key] += 1

    def update(self, figures: Mapping[str, float | None]) -> None:
        for key, value in figures.items():
            self.note(key, value)

    def totals(self) -> dict[str, float]:
        means = {key: fmean(values) for key, values in self._noted.items()}
        return {**means, **self._counts, "tokens/computed": self._computed, "perf/flops": self._flops}


class OptimizerStep:
    def __init__(self, role: str) -> None:
        self._role, self._skipped = role, 0

    def step(self, learner: Trainable, lr: float, step_metrics: StepMetrics) -> None:
        norm = learner.optim_step(lr)
        if norm is None or math.isfinite(norm):
            self._skipped = 0
            step_metrics.note(f"{self._role}/grad_norm", norm)
            return
        self._skipped += 1
        if self._skipped == MAX_SKIPPED:
            raise TrainingError(
                f"the {self._role}'s gradient was not finite {MAX_SKIPPED} times in a row, and none was applied. "
                "Check the rewards' scale and any loss of your own, or lower the learning rate"
            )
        logger.warning("the %s's gradient is not finite, so its update is skipped", self._role)
        step_metrics.add(f"{self._role}/skipped_updates")
