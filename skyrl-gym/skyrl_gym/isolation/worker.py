"""One worker: the calls that it has in flight, and which of them is to blame when it freezes, dies or grows too large.

A call is blamed only on evidence: the stack of the thread that crashed or froze, or having had the process to itself.
Without any, the calls are tried again in ever smaller company.
"""

import asyncio
import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from skyrl_gym.error import Error
from skyrl_gym.isolation.call import DeadlineError
from skyrl_gym.isolation.process import WorkerProcess

SPARES = 4  # workers for the calls that are tried again apart from the rest
START_SECONDS = 600.0  # for importing a user's code

_PING_SECONDS = 0.2
_GRACE_SECONDS = 0.5  # on top of a call's deadline, which a worker that is not frozen keeps by itself
_MAX_FAILED_STARTS = 3
_LOSSES_IN_COMPANY = 3  # a call that has lost so many workers to others moves away from them

_numbers = itertools.count()


class Lost(Exception):
    """The call's worker has gone, and the call was not found guilty."""


@dataclass(eq=False)
class Tenant:
    """A remote object, and what is held against its current call."""

    recipe: bytes  # a pickled function that imports what is needed, and returns the object's constructor
    owner: int = field(default_factory=lambda: next(_numbers))
    worker: "Worker | None" = None
    company: float | None = None  # on a spare worker, the most calls to be tried there at once; None: a usual worker
    stuck_at: str | None = None  # it is tried again only beside calls that were stuck in the same place
    suspected: bool = False  # of ending a worker that left no evidence
    losses: int = 0
    failed_starts: int = 0


@dataclass(frozen=True)
class _Pending:
    tenant: Tenant
    name: str
    timeout: float
    answer: asyncio.Future[tuple[str, Any]]


class Worker:
    def __init__(self, process: WorkerProcess, memory_limit: float, *, spare: bool) -> None:
        self.process, self.spare, self.alive = process, spare, True
        self.retired = False  # if so, it holds something stuck: it takes nobody new, and is killed once it is empty
        self.tenants: set[Tenant] = set()
        self.on_trial: set[Tenant] = set()
        self._memory_limit, self._served, self._has_answered = memory_limit, 0, False
        self._pending: dict[int, _Pending] = {}
        self._keys: dict[bytes, int] = {}
        self._loading = 0
        self._silence = 0.0  # seconds
        self._inquiry: Iterator[None] | None = None

    @property
    def idle(self) -> bool:
        return not self._pending and not self.on_trial

    def admit(self, tenant: Tenant) -> None:
        tenant.worker, self._served = self, self._served + 1
        self.tenants.add(tenant)
        if tenant.company is not None:
            self.on_trial.add(tenant)
        if tenant.recipe not in self._keys:
            self._keys[tenant.recipe], self._loading = len(self._keys), self._loading + 1
            self.process.send("load", self._keys[tenant.recipe], tenant.recipe, [*map(str, sys.path)])

    def dismiss(self, tenant: Tenant) -> None:
        if tenant.worker is self:
            tenant.worker = None
            self.tenants.discard(tenant)
            self.on_trial.discard(tenant)
            self.process.send("forget", tenant.owner)
            if self.retired and not self.tenants:
                self.kill()

    def post(self, tenant: Tenant, method: str, arguments: bytes) -> int:
        """Sends a call, and returns the number that its answer will have."""
        self.process.send("call", number := next(_numbers), tenant.owner, self._keys[tenant.recipe], method, arguments)
        return number

    async def call(self, tenant: Tenant, name: str, timeout: float, method: str, arguments: bytes) -> tuple[str, Any]:
        """Returns the kind of the answer and its value. Raises `Lost`, or an `Error` if the call ended the worker."""
        if tenant.worker is not self:
            raise Lost
        loop, number = asyncio.get_running_loop(), self.post(tenant, method, arguments)
        pending = self._pending[number] = _Pending(tenant, name, timeout, loop.create_future())
        try:
            return await pending.answer
        finally:
            if self._pending.pop(number, None) and self.alive:
                self.process.send("cancel", tenant.owner)

    def read(self) -> None:
        messages = self.process.receive()
        if messages is None:
            return self._died()
        self._loading -= messages.count(("loaded",))
        if self._outgrown():  # before the answers count, since one of them may be the culprit's
            return None
        if messages:
            self._silence, self._inquiry = 0.0, None
        for kind, *content in messages:
            if kind == "answer":
                self._answered(*content)
            self.retired |= kind == "stuck"

    def tick(self, seconds: float) -> None:
        if self.process.has_exited:  # a child of its own may hold the socket open
            self.read()
            return self._died() if self.alive else None
        if self._outgrown():
            return None
        if not self.tenants and (self.retired or self.spare):
            return self.kill()
        if self._pending:
            self._silence += seconds
            self._inquiry = self._inquiry or self._inquire()
            next(self._inquiry, None)
        else:
            self._silence, self._inquiry = 0.0, None

    def kill(self, grace: float = 0.0) -> None:
        """Ends the process. Calls that have no verdict yet are lost."""
        self.alive = False
        for tenant in self.tenants:
            tenant.worker = None
        for pending in self._pending.values():
            if not pending.answer.done() and not pending.answer.get_loop().is_closed():
                pending.answer.set_exception(Lost())
        self.tenants, self.on_trial, self._pending = set(), set(), {}
        self.process.kill(grace)

    def _answered(self, number: int, kind: str, value: Any) -> None:
        self._has_answered = True
        if (pending := self._pending.pop(number, None)) is None or pending.answer.done():
            return
        if kind == "late":
            complaint, place, hindrance = value
            kind, value = "late" if hindrance is None else "hindered", _at(complaint, place)
            pending.tenant.stuck_at = place if hindrance == "place" else None
            self.retired = True
        pending.answer.set_result((kind, value))

    def _inquire(self) -> Iterator[None]:
        """Follows a silence, one tick at a time. Any message ends it; if none comes in time, the worker is frozen."""
        yield from self._until(_PING_SECONDS)
        self.process.send("ping")
        patience = min(pending.timeout for pending in self._pending.values()) + _GRACE_SECONDS
        patience = max(patience, START_SECONDS) if self._loading else patience
        yield from self._until(patience / 4)
        ticks, seen = self.process.cpu_ticks(), []
        for moment in (patience * 0.6, patience):  # two looks, since many short calls in a row are silent too
            yield from self._until(moment)
            self.process.ask_for_stack(ticks)
            asked = self._silence
            yield
            while not any(stack := self.process.read_stack()) and self._silence < asked + 2:
                yield
            seen.append(stack)
        (first, _), (second, place) = seen
        culprit = self._call_of(first) if first == second else None
        if culprit is not None:
            yield from self._until(culprit.timeout)
        self._judge(culprit, None, place)

    def _until(self, silence: float) -> Iterator[None]:
        while self._silence < silence:
            yield

    def _outgrown(self) -> bool:
        if outgrown := self.process.memory_bytes() > self._memory_limit:
            place = self.process.stack_now() if self._served == 1 else ""
            self._judge(None, f"outgrew its memory limit of {self._memory_limit / 1e9:.3g} GB", place)
        return outgrown

    def _died(self) -> None:
        ending = self.process.ending()
        owner, place = self.process.read_stack()
        self._judge(self._call_of(owner), ending, place)

    def _call_of(self, owner: int | None) -> _Pending | None:
        return next((pending for pending in self._pending.values() if pending.tenant.owner == owner), None)

    def _judge(self, culprit: _Pending | None, ending: str | None, place: str) -> None:
        """Kills the worker, and decides the fate of each call. `ending` says what became of it; None: it froze."""
        calls = [pending for pending in self._pending.values() if not pending.answer.done()]
        starting = bool(self._loading) and not self._has_answered
        if culprit is None and self._served == 1 and calls and not starting:
            culprit = calls[0]
        for pending in calls:
            tenant = pending.tenant
            tenant.losses += 1
            if pending is culprit and ending is None:
                complaint = f"{pending.name} did not return within {pending.timeout:g} s, and froze its worker process"
                pending.answer.set_exception(DeadlineError(_at(complaint, place)))
            elif pending is culprit:
                pending.answer.set_exception(Error(_at(f"in {pending.name}, the worker process {ending}", place)))
            elif starting:
                tenant.failed_starts += 1
                if tenant.failed_starts >= _MAX_FAILED_STARTS or ending is None:
                    how = ending or f"took over {START_SECONDS:g} s"
                    pending.answer.set_exception(Error(_at(f"in importing the code, the worker process {how}", place)))
            elif culprit is None or ending is None or tenant.losses % _LOSSES_IN_COMPANY == 0:
                # After a freeze they spread out too, since each further one in their company costs a whole deadline.
                tenant.suspected |= culprit is None
                tenant.company = math.ceil(min(tenant.company or math.inf, len(calls)) / SPARES)
        self.kill()


def _at(complaint: str, place: str) -> str:
    return f"{complaint}; it was in {place}" if place else complaint
