"""Schedules training requests. Each run executes one at a time; runs on one base model share micro-batches."""

from collections.abc import Mapping

from tx.error import TxError
from tx.models.decoder import Model
from tx.tinker.engine.barriers import Barriers
from tx.tinker.engine.context import EngineContext
from tx.tinker.engine.live_states import LiveStates
from tx.tinker.engine.turns import Turns
from tx.tinker.store import queue
from tx.tinker.store.queue import Work
from tx.training.job import Job
from tx.training.learner import Learner

PASSES = ("forward", "forward_backward")


class TrainingLane:
    def __init__(self, context: EngineContext, models: Mapping[str, Model], states: LiveStates) -> None:
        self._context, self._states, self._barriers = context, states, Barriers(context, states)
        self._learners = {name: Learner(model, context.settings) for name, model in models.items()}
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
            model = next(iter(active.values())).base_model
            active = {job: work for job, work in active.items() if work.base_model == model}
            self._context.link.running([work.id for work in active.values()])
            parts = self._learners[model].step(active)
            self.turns.served(active[parts[0].job])  # the others only had the room that it left
            for job, _ in parts:
                if job.finished:
                    self._finish(active[job], job)

    def _start(self, work: Work) -> None:
        self._context.link.running([work.id])
        if work.arguments.get("continues") and work.answered is None:
            with self._context.database.read() as session:
                orphaned = not queue.succeeded(session, work.owner, work.seq_id - 1)
            if orphaned:
                self._context.fail(work, TxError("the SDK split this call, and an earlier part of it failed"))
                self.turns.remove(work)
                return
        try:
            if "refusal" in work.arguments:
                raise TxError(work.arguments["refusal"])
            adapter, data = self._states.get(work.owner).adapter, self._context.tensors_of(work)
            loss, config = work.arguments["loss"], work.arguments["config"]
            self._jobs[work.id] = Job(adapter, data, loss, config, backward=work.kind == "forward_backward")
        except Exception as error:
            self._fail(work, error)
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
            self._fail(work, error)
        else:
            result = {"metrics": {"loss:sum": job.total}, "widths": work.arguments["widths"]}
            self._context.answer(
                work, result, {"logprobs": job.logprobs, "lengths": job.lengths}, close=not job.backward
            )

    def _fail(self, work: Work, error: Exception) -> None:
        """Fails a pass. If it is a later part of a call that the SDK split, the earlier parts' gradient goes too."""
        if not work.arguments.get("continues") or work.answered is not None:
            return self._context.fail(work, error)
        result = self._context.failure(work, error)
        result["error"] += (
            "; the SDK split this call, so the run's whole gradient was dropped: "
            "send again every forward_backward since its last optim_step"
        )
        try:
            self._states.drop_gradient(work, result)
        except Exception as cause:  # the earlier parts stay in the gradient, so the run must take no more steps
            self._context.fail(work._replace(answered=0), cause)
