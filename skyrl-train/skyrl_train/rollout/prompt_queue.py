"""Decides which prompts come next, and remembers those that were drawn and not yet trained on."""

import collections
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from skyrl_train.dataset.order import Cursor

UNMEASURED = 0.5  # the pass rate of a prompt that was never scored


class PromptRef(NamedTuple):
    """Refers to one row in one epoch."""

    epoch: int
    row: int


@dataclass(frozen=True)
class DataState:
    """Where the data stands after a step."""

    cursor: Cursor
    owed: Sequence[PromptRef] = ()  # before the cursor, and not yet done with; the longest-waiting first
    order: Sequence[int] | None = None  # of the cursor's epoch, if a curriculum chose it


class PromptQueue:
    """Hands out prompts. Each is open from when it is drawn until a step settles it, so none in flight is lost."""

    def __init__(
        self, data_state: DataState, epochs: int | None, pass_rates: Mapping[int, float] | None = None
    ) -> None:
        """Starts from `data_state`. With `pass_rates`, each epoch that begins is put in their order."""
        self._cursor, self._order = data_state.cursor, data_state.order
        self._epochs, self._pass_rates = math.inf if epochs is None else epochs, pass_rates
        self._queue = collections.deque(ref for ref in data_state.owed if ref.epoch < self._epochs)
        self._later = [ref for ref in data_state.owed if ref.epoch >= self._epochs]  # the limit was lowered
        self._open: dict[PromptRef, None] = {}

    @property
    def exhausted(self) -> bool:
        return not self._queue and self._cursor.epoch >= self._epochs

    @property
    def data_state(self) -> DataState:
        return DataState(self._cursor, (*self._open, *self._queue, *self._later), self._order)

    def draw(self, count: int) -> list[PromptRef]:
        """Draws `count` prompts, or fewer if an epoch ends. Those that are owed come first."""
        refs = [self._queue.popleft() for _ in range(min(count, len(self._queue)))]
        if len(refs) < count and self._cursor.epoch < self._epochs:
            refs += map(PromptRef, itertools.repeat(self._cursor.epoch), self._next_rows(count - len(refs)))
        self._open.update(dict.fromkeys(refs))
        return refs

    def requeue(self, ref: PromptRef) -> None:
        del self._open[ref]
        self._queue.appendleft(ref)

    def settle(self, refs: Iterable[PromptRef]) -> None:
        for ref in refs:
            del self._open[ref]

    def _next_rows(self, count: int) -> Sequence[int]:
        cursor = self._cursor
        if self._pass_rates and cursor.offset == 0:
            rates = dict(self._pass_rates)
            self._order = sorted(cursor.take(cursor.rows)[0], key=lambda row: -rates.get(row, UNMEASURED))
        shuffled, self._cursor = cursor.take(count)
        rows = shuffled if self._order is None else self._order[cursor.offset : cursor.offset + count]
        if self._cursor.offset == 0:
            self._order = None
        return rows


def batches_left(data_state: DataState, epochs: int, size: int, *, across_epochs: bool) -> int:
    """How many batches are left, if no group is dropped.

    Unless batches go `across_epochs`, each epoch ends with a short one.
    """
    cursor, owed = data_state.cursor, sum(ref.epoch < epochs for ref in data_state.owed)
    if cursor.epoch >= epochs:
        return math.ceil(owed / size)
    if across_epochs:
        return math.ceil((owed + (epochs - cursor.epoch) * cursor.rows - cursor.offset) / size)
    return Cursor(cursor.rows, cursor.seed, cursor.epoch, cursor.offset - owed).batches_until(epochs, size)
