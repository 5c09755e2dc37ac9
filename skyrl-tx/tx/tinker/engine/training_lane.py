"""Schedules training requests. Each run executes one at a time; those of different runs share micro-batches."""

from tx.models.decoder import Model
from tx.tinker.engine.barriers import Barriers
from tx.tinker.engine.context import EngineContext
from tx.tinker.engine.live_states import LiveStates
from tx.tinker.engine.turns import Turns
from tx.tinker.store.queue import Work
from tx.training.job import Job
from tx.training.learner import Learner

PASSES = ("forward", "forward_backward")


class TrainingLane:
    def __init__(self, context: EngineContext, model: Model, states: LiveStates) -> None:
        self._context, self._states, self._learner = context, states, Learner(model, context.settings)
        self._barriers = Barriers(context, states, model.architecture)
        self._jobs: dict[str, Job] = {}  # by request
        self.turns = Turns()

    def turn(self) -> None:
        """Runs at most one barrier (an optimizer step, load or save) for each tenant, and then one micro-batch."""
        for work in {work.tenant: work for work in self.turns.heads()[::-1] if work.kind not in PASSES}.values():
            self._context.link.running([work.id])
            try:
                self._barriers.run(work)
            except Exception as error:
                self._context.fail(work, error)
            self.turns.remove(work)
        for work in self.turns.heads():
            has_room = len(self._jobs) < self._context.settings.max_lora_adapters
            if has_room and work.kind in PASSES and work.id not in self._jobs:
                self._start(work)
        if active := {self._jobs[work.id]: work for work in self.turns.heads() if work.id in self._jobs}:
            self._context.link.running(self._jobs)
            parts = self._learner.step(active)
            self.turns.served(active[parts[0].job])  # the others only had the room that it left
            for job, _ in parts:
                if job.finished:
                    self._finish(active[job], job)

    def _start(self, work: Work) -> None:
        self._context.link.running([work.id])
        try:
            adapter, data = self._states.get(work.owner).adapter, self._context.tensors_of(work)
            loss, config = work.arguments["loss"], work.arguments["config"]
            self._jobs[work.id] = Job(adapter, data, loss, config, backward=work.kind == "forward_backward")
        except Exception as error:
            self._context.fail(work, error)
            self.turns.remove(work)

    def _finish(self, work: Work, job: Job) -> None:
        del self._jobs[work.id]
        self.turns.remove(work)
        try:
            if job.error is not None:
                raise job.error
            if job.backward:
                self._states.add_gradient(work, job)
        except Exception as error:
            self._context.fail(work, error)
        else:
            result = {"metrics": {"loss:sum": job.total}, "widths": work.arguments["widths"]}
            self._context.answer(
                work, result, {"logprobs": job.logprobs, "lengths": job.lengths}, close=not job.backward
            )
