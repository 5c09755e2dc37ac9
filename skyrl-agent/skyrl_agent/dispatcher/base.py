"""What a dispatcher is given, and what it must do."""

import contextlib
from abc import abstractmethod
from collections.abc import AsyncIterator, Hashable
from typing import Protocol

from skyrl_agent.config.section import Section
from skyrl_agent.runtime import Runtime


class Job(Protocol):
    """One episode. Each stage has a deadline and records its own failure, so none hangs or raises."""

    @property
    def key(self) -> Hashable:
        """Jobs with equal keys may use one runtime in turn."""
        ...

    def new_runtime(self) -> Runtime: ...

    async def set_up(self, runtime: Runtime) -> bool:
        """Whether to go on."""
        ...

    async def run(self, runtime: Runtime) -> bool: ...

    async def grade(self, runtime: Runtime) -> bool:
        """On a new runtime, which the agent has never touched."""
        ...


class Dispatcher(Section):
    """Its bounds hold over all the jobs that it is given, from any number of batches at once."""

    @abstractmethod
    async def dispatch(self, job: Job) -> None:
        """Returns once the job has ended."""


@contextlib.asynccontextmanager
async def new_runtime(job: Job) -> AsyncIterator[Runtime]:
    runtime = job.new_runtime()
    try:
        yield runtime
    finally:
        await runtime.close()


async def grade(job: Job) -> None:
    async with new_runtime(job) as runtime:
        await job.grade(runtime)
