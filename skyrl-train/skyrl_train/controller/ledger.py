"""Which prompts come next, and which are still owed."""

import collections
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from skyrl_train.dataset.order import Cursor

UNMEASURED = 0.5  # the pass rate of a prompt that was never scored


class Ticket(NamedTuple):
    """One play of a row."""

    epoch: int
    row: int


@dataclass(frozen=True)
class Place:
    """Where the data stands after a step."""

    cursor: Cursor
    owed: Sequence[Ticket] = ()  # before the cursor, and not yet done with; the longest-waiting first
    order: Sequence[int] | None = None  # of the cursor's epoch, if a curriculum chose it


class Ledger:
    """A ticket is open from when it is drawn until a step settles it, so one that is in flight is never lost."""

    def __init__(self, place: Place, epochs: int | None, pass_rates: Mapping[int, float] | None = None) -> None:
        """With `pass_rates`, each epoch that begins is put in their order."""
        self._cursor, self._order = place.cursor, place.order
        self._epochs, self._pass_rates = math.inf if epochs is None else epochs, pass_rates
        self._queue = collections.deque(ticket for ticket in place.owed if ticket.epoch < self._epochs)
        self._later = [ticket for ticket in place.owed if ticket.epoch >= self._epochs]  # the limit was lowered
        self._open: dict[Ticket, None] = {}

    @property
    def exhausted(self) -> bool:
        return not self._queue and self._cursor.epoch >= self._epochs

    @property
    def place(self) -> Place:
        return Place(self._cursor, (*self._open, *self._queue, *self._later), self._order)

    def draw(self, count: int) -> list[Ticket]:
        """Those that are owed come first. Fewer, if an epoch ends."""
        tickets = [self._queue.popleft() for _ in range(min(count, len(self._queue)))]
        if len(tickets) < count and self._cursor.epoch < self._epochs:
            tickets += map(Ticket, itertools.repeat(self._cursor.epoch), self._next_rows(count - len(tickets)))
        self._open.update(dict.fromkeys(tickets))
        return tickets

    def requeue(self, ticket: Ticket) -> None:
        del self._open[ticket]
        self._queue.appendleft(ticket)

    def settle(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            del self._open[ticket]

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


def batches_left(place: Place, epochs: int, size: int, *, across_epochs: bool) -> int:
    """If no group is dropped. Unless batches go `across_epochs`, each epoch ends with a short one."""
    cursor, owed = place.cursor, sum(ticket.epoch < epochs for ticket in place.owed)
    if cursor.epoch >= epochs:
        return math.ceil(owed / size)
    if across_epochs:
        return math.ceil((owed + (epochs - cursor.epoch) * cursor.rows - cursor.offset) / size)
    return Cursor(cursor.rows, cursor.seed, cursor.epoch, cursor.offset - owed).batches_until(epochs, size)
