"""Decides which prompts come next, and remembers those that were drawn and not yet trained on."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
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
        self,
        data_state: DataState,
        epochs: int | None,
        pass_rates: Mapping[int, float] | None = None,
        chooses: Callable[[PromptRef], bool] | None = None,
        patience: int = 1,
    ) -> None:
        """Starts from `data_state`. With `pass_rates`, each epoch that begins is put in their order.

        A prompt that `chooses` turns down misses its epoch. After `patience` whole epochs of those, none is left.
        """
        self._chooses, self._patience, self._none_chosen = chooses, patience, False
        self.skipped = 0  # prompts that were turned down
        self._cursor, self._order = data_state.cursor, data_state.order
        self._epochs, self._pass_rates = math.inf if epochs is None else epochs, pass_rates
        self._queue = collections.deque(ref for ref in data_state.owed if ref.epoch < self._epochs)
        self._later = [ref for ref in data_state.owed if ref.epoch >= self._epochs]  # the limit was lowered
        self._open: dict[PromptRef, None] = {}

    @property
    def exhausted(self) -> bool:
        return not self._queue and (self._cursor.epoch >= self._epochs or self._none_chosen)

    @property
    def data_state(self) -> DataState:
        return DataState(self._cursor, (*self._open, *self._queue, *self._later), self._order)

    def draw(self, count: int) -> list[PromptRef]:
        """Draws `count` prompts, or fewer if an epoch ends. Those that are owed come first."""
        owed = min(count, len(self._queue))
        fresh = self._next_chosen(count - owed)
        refs = [*(self._queue.popleft() for _ in range(owed)), *fresh]
        self._open.update(dict.fromkeys(refs))
        return refs

    def requeue(self, ref: PromptRef) -> None:
        del self._open[ref]
        self._queue.appendleft(ref)

    def settle(self, refs: Iterable[PromptRef]) -> None:
        for ref in refs:
            del self._open[ref]
            self._none_chosen = False  # how it did may change the choice

    def _next_chosen(self, count: int) -> list[PromptRef]:
        """The next prompts that are chosen, all of one epoch. If it finds none, the cursor stays where it was."""
        start, refs, seen = (self._cursor, self._order), list[PromptRef](), 0
        end = min(self._epochs, self._cursor.epoch + bool(self._cursor.offset) + self._patience)
        try:
            while len(refs) < count and self._cursor.epoch < (refs[0].epoch + 1 if refs else end):
                due = [*map(PromptRef, itertools.repeat(self._cursor.epoch), self._next_rows(count - len(refs)))]
                refs, seen = refs + [*filter(self._chooses, due)] if self._chooses else due, seen + len(due)
        except Exception:
            self._cursor, self._order = start
            raise
        if seen and not refs:
            (self._cursor, self._order), self._none_chosen = start, True
        else:
            self.skipped += seen - len(refs)
        return refs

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
