"""The worker processes of a run: starting them, choosing one for each object, and ending them."""

import asyncio
import contextlib
import contextvars
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from skyrl_gym.error import ConfigError
from skyrl_gym.isolation.process import WorkerProcess
from skyrl_gym.isolation.worker import SPARES, Tenant, Worker

_TICK_SECONDS = 0.05
_EXIT_SECONDS = 2.0  # for a sound worker's `atexit` functions

_in_use: contextvars.ContextVar["Workers | None"] = contextvars.ContextVar("workers", default=None)


class Workers:
    """Processes for a user's code. Within `with Workers():`, `run_episode` runs every environment in one of them.

    One that hangs, crashes or uses over `memory_gb` (by default half of the machine's) is killed and replaced. Each
    first imports `imports`, which are modules or files. They serve one event loop at a time.
    """

    def __init__(self, count: int = 1, *, memory_gb: float | None = None, imports: Sequence[str] = ()) -> None:
        if count < 1:
            raise ConfigError(f"there must be at least one worker, not {count}")
        if memory_gb is not None and not (memory_gb > 0 and Path("/proc/self/statm").exists()):
            raise ConfigError("a worker's memory limit must be above 0, and needs Linux's /proc")
        self._count, self._imports, self._folder = count, imports, os.getcwd()
        self._memory_limit = _machine_bytes() / 2 if memory_gb is None else memory_gb * 1e9
        self._workers: list[Worker] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._entered = contextlib.ExitStack()
        weakref.finalize(self, _end, self._workers, os.getpid())

    @staticmethod
    def current() -> "Workers | None":
        """The workers that are in use here, if any."""
        return _in_use.get()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Uses them within a block and the tasks that it starts, and leaves them running after it."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._loop = None
        _end(self._workers, os.getpid())

    def __enter__(self) -> Self:
        self._entered.callback(self.close)
        self._entered.enter_context(self.in_use())
        self._usual()  # they start while the caller loads its model
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.close()

    def _attach(self) -> None:
        """Moves the sockets and the timer to the running event loop."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop = loop
            for worker in self._living():
                worker.process.attach(loop, worker.read)
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_later(_TICK_SECONDS, self._tick, loop, loop.time())

    def _tick(self, loop: asyncio.AbstractEventLoop, before: float) -> None:
        now = loop.time()
        self._timer = loop.call_later(_TICK_SECONDS, self._tick, loop, now)
        for worker in self._living():
            worker.tick(min(now - before, 4 * _TICK_SECONDS))  # while this process stood still, no answer could come

    async def _place(self, tenant: Tenant) -> Worker:
        if tenant.company is None:
            worker: Worker | None = min(self._usual(), key=lambda each: len(each.tenants))
        else:
            while (worker := self._spare_for(tenant, tenant.company)) is None:
                await asyncio.sleep(_TICK_SECONDS)
        assert worker is not None
        worker.admit(tenant)
        return worker

    def _usual(self) -> list[Worker]:
        usual = [worker for worker in self._living() if not worker.spare and not worker.retired]
        return usual + [self._start(spare=False) for _ in range(self._count - len(usual))]

    def _spare_for(self, tenant: Tenant, company: float) -> Worker | None:
        """A spare worker with room for one more call. A call that must be alone gets a new process."""
        spares = [worker for worker in self._living() if worker.spare and not worker.retired]
        roomy = [worker for worker in spares if company > 1 and _has_room(worker, tenant)]
        if tenant.stuck_at is not None:
            for worker in roomy:
                if any(other.stuck_at == tenant.stuck_at for other in worker.on_trial):
                    return worker
        idle = next((worker for worker in spares if worker.idle), None)
        if idle is not None and company > 1:
            return idle
        if len(spares) < SPARES:
            return self._start(spare=True)
        if idle is not None:
            idle.kill()
            return self._start(spare=True)
        return min(roomy, key=lambda worker: len(worker.on_trial), default=None)

    def _start(self, *, spare: bool) -> Worker:
        worker = Worker(WorkerProcess(self._imports, self._count, self._folder), self._memory_limit, spare=spare)
        self._workers.append(worker)
        if self._loop is not None:
            worker.process.attach(self._loop, worker.read)
        return worker

    def _living(self) -> list[Worker]:
        self._workers[:] = [worker for worker in self._workers if worker.alive]
        return list(self._workers)


def _has_room(worker: Worker, tenant: Tenant) -> bool:
    together = [tenant, *worker.on_trial]
    places = {each.stuck_at for each in together} - {None}
    return len(places) <= 1 and all(len(together) <= (each.company or math.inf) for each in together)


def _end(workers: list[Worker], pid: int) -> None:
    living = [worker for worker in workers if worker.alive and os.getpid() == pid]  # not in a forked child
    workers.clear()
    for worker in living:
        worker.process.hang_up()
    for worker in living:
        worker.kill(_EXIT_SECONDS if not worker.retired and not worker.tenants else 0.0)


def _machine_bytes() -> float:
    """The machine's memory, or its container's limit if that is lower."""
    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            found.append(int(Path(limit).read_text()))
    return min(found)
