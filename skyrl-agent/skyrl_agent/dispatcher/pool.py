"""The pool dispatcher: runtimes that serve one episode after another, for tasks whose `open` is costly."""

import collections
from collections.abc import Hashable
from functools import cached_property

from skyrl_agent.config.section import Count
from skyrl_agent.deadline import to_the_end
from skyrl_agent.dispatcher.base import Dispatcher, Job, grade
from skyrl_agent.dispatcher.slots import Slots
from skyrl_agent.runtime import Runtime

_BEFORE_ANY_JOB = -1


class _Stock:
    def __init__(self, size: int, graders: int) -> None:
        self.size, self.places, self.graders = size, Slots(size), Slots(graders)
        self.idle: list[tuple[Hashable, Runtime]] = []
        self.busy = 0
        self.wanted: collections.Counter[Hashable] = collections.Counter()  # by the jobs that have yet to run

    async def play(self, job: Job) -> bool:
        self.busy += 1
        runtime, sound = None, False
        try:
            runtime = await self._take(job)
            if await job.set_up(runtime) and await job.run(runtime):
                await runtime.reset()
                self.idle.append((job.key, runtime))
                sound = True
        finally:
            if runtime is not None and not sound:  # after a failure, nobody knows what state it is in
                await runtime.close()
            self.busy -= 1
        return sound

    async def close_unwanted(self) -> None:
        """Closes the idle runtimes that no waiting job can use.

        Each counts toward the pool's size until it has closed.
        """
        while self._unwanted() is not None:
            async with self.places.held(_BEFORE_ANY_JOB):
                if (at := self._unwanted()) is not None:
                    self.busy += 1
                    try:
                        await self.idle.pop(at)[1].close()
                    finally:
                        self.busy -= 1

    def _unwanted(self) -> int | None:
        return next((at for at, (key, _) in enumerate(self.idle) if not self.wanted[key]), None)

    async def _take(self, job: Job) -> Runtime:
        for at, (key, _) in enumerate(self.idle):
            if key == job.key:
                return self.idle.pop(at)[1]
        if self.busy + len(self.idle) > self.size:
            await self.idle.pop(0)[1].close()
        return job.new_runtime()


class Pool(Dispatcher):
    """Reuses runtimes between episodes with the same key. A runtime is closed once no waiting episode can use it."""

    runtimes: Count = 32
    grade: Count = 8  # each on a new runtime, beside those

    @cached_property
    def _stock(self) -> _Stock:
        return _Stock(self.runtimes, self.grade)

    async def dispatch(self, job: Job) -> None:
        stock = self._stock
        stock.wanted[job.key] += 1
        try:
            async with stock.places.held():
                ran = await stock.play(job)
        finally:
            stock.wanted -= collections.Counter([job.key])
            await to_the_end(stock.close_unwanted())
        if ran:
            async with stock.graders.held():
                await grade(job)
