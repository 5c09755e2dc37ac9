"""The pipeline dispatcher: separate pools for set-up, running and grading, so the model need not wait for sandboxes."""

import contextlib
from functools import cached_property
from typing import NamedTuple, Self

from pydantic import model_validator

from skyrl_agent.config.section import Count
from skyrl_agent.dispatcher.base import Dispatcher, Job, grade, new_runtime
from skyrl_agent.dispatcher.slots import Slots

_FEEDS_THE_MODEL, _CAN_WAIT = 0, 1


class _Pools(NamedTuple):
    set_up: Slots
    run: Slots
    grade: Slots
    runtimes: Slots


class Pipeline(Dispatcher):
    """Overlaps the set-up, running and grading of different episodes.

    Set-up has the first claim on runtimes. Grading takes those left over, and all of them at the end of a batch.
    """

    run: Count = 32
    set_up: Count | None = None  # episodes being set up, or set up and waiting to run
    grade: Count | None = None
    runtimes: Count | None = None

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        set_up = self.set_up or (3 * self.run + 1) // 2
        runtimes = self.runtimes or max(3 * self.run, set_up + self.run + 1)
        if self.set_up is None:
            set_up = max(1, min(set_up, (runtimes - self.run) * 3 // 4))
        return set_up, self.run, self.grade or runtimes, runtimes

    @model_validator(mode="after")
    def _leave_room_for_grading(self) -> Self:
        set_up, run, _, runtimes = self.sizes
        if runtimes <= set_up + run:
            raise ValueError(f"runtimes must be above set_up + run, {set_up + run}, to leave one for grading")
        return self

    @cached_property
    def _pools(self) -> _Pools:
        return _Pools(*map(Slots, self.sizes))

    async def dispatch(self, job: Job) -> None:
        pools = self._pools
        async with contextlib.AsyncExitStack() as held:
            async with pools.set_up.held():
                await held.enter_async_context(pools.runtimes.held(_FEEDS_THE_MODEL))
                runtime = await held.enter_async_context(new_runtime(job))
                if not await job.set_up(runtime):
                    return
                await held.enter_async_context(pools.run.held())  # the last in, so it is freed before the clean-up
            if not await job.run(runtime):
                return
        async with pools.grade.held(), pools.runtimes.held(_CAN_WAIT):
            await grade(job)
