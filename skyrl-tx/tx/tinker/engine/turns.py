"""Round-robin scheduling: among tenants, and among each tenant's own runs or sampling sessions."""

import itertools
from collections import OrderedDict, deque

from tx.tinker.store.queue import Work


class Turns:
    """Orders the waiting requests so that tenants, and each tenant's lines, take turns.

    A line is the requests of one run or sampling session, in their order.
    """

    def __init__(self) -> None:
        self._tenants: OrderedDict[str, OrderedDict[str, deque[Work]]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._tenants)

    def add(self, work: Work) -> None:
        self._tenants.setdefault(work.tenant, OrderedDict()).setdefault(work.owner, deque()).append(work)

    def first(self) -> Work:
        return next(iter(next(iter(self._tenants.values())).values()))[0]

    def heads(self) -> list[Work]:
        """The first request of every line: each tenant's first line, then each one's second, and so on."""
        rounds = itertools.zip_longest(*(lines.values() for lines in self._tenants.values()))
        return [line[0] for lines in rounds for line in lines if line is not None]

    def is_head(self, work: Work) -> bool:
        line = self._tenants.get(work.tenant, OrderedDict()).get(work.owner)
        return line is not None and line[0] is work

    def served(self, work: Work, *, whole: bool = True) -> None:
        """Moves the request's tenant to the back. If `whole`, its line also moves behind the tenant's other lines."""
        self._tenants.move_to_end(work.tenant)
        if whole:
            self._tenants[work.tenant].move_to_end(work.owner)

    def remove(self, head: Work) -> None:
        lines = self._tenants[head.tenant]
        lines[head.owner].popleft()
        if not lines[head.owner]:
            del lines[head.owner]
        if not lines:
            del self._tenants[head.tenant]
