"""The batch dispatcher: a fixed number of workers, each of which takes an episode from start to end."""

from functools import cached_property

from skyrl_agent.config.section import Count
from skyrl_agent.dispatcher.base import Dispatcher, Job, grade, new_runtime
from skyrl_agent.dispatcher.slots import Slots


class Batch(Dispatcher):
    workers: Count = 32

    @cached_property
    def _workers(self) -> Slots:
        return Slots(self.workers)

    async def dispatch(self, job: Job) -> None:
        async with self._workers.held():
            async with new_runtime(job) as runtime:
                ran = await job.set_up(runtime) and await job.run(runtime)
            if ran:
                await grade(job)
