"""The base class of dispatchers, and the interface of the jobs that they schedule."""

import contextlib
from abc import abstractmethod
from collections.abc import AsyncIterator, Hashable
from typing import Protocol

from skyrl_agent.config.section import Section
from skyrl_agent.runtime import Runtime


class Job(Protocol):
    """One episode, as a dispatcher sees it.

    Each stage has a deadline and records its own failure, so none hangs or raises.
    """

    @property
    def key(self) -> Hashable:
        """Says which runtimes the job can reuse: jobs with equal keys may use one runtime in turn."""
        ...

    def new_runtime(self) -> Runtime: ...

    async def set_up(self, runtime: Runtime) -> bool:
        """Prepares the episode on `runtime`, and returns whether to go on to run it."""
        ...

    async def run(self, runtime: Runtime) -> bool: ...

    async def grade(self, runtime: Runtime) -> bool:
        """Grades the episode. `runtime` must be a new one, which the agent has never touched."""
        ...


class Dispatcher(Section):
    """Schedules the set-up, running and grading of episodes.

    Its concurrency limits cover all the jobs that it is given, from any number of batches at once.
    """

    @abstractmethod
    async def dispatch(self, job: Job) -> None:
        """Takes a job through its stages, and returns once it has ended."""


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
