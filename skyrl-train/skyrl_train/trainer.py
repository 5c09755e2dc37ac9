"""The one loop: collect a batch, update, publish the weights; now and then evaluate and save."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from skyrl_train import storage
from skyrl_train.cancellation import promptly_cancelled, uncancelled
from skyrl_train.checkpoints.run_folder import RunFolder
from skyrl_train.checkpoints.store import Writes
from skyrl_train.compute import compute, in_thread
from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.dataset.order import Cursor
from skyrl_train.error import LearnerLost, OutOfPrompts
from skyrl_train.methods.base import Batch, Method
from skyrl_train.tracking.callbacks import Callback, run_callbacks
from skyrl_train.tracking.record import Entry
from skyrl_train.tracking.tracker import Tracker, naming_stalls

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        config: TrainerConfig,
        method: Method[Any],
        run: RunFolder,
        tracker: Tracker,
        peak_memory: Callable[[], float],
        *,
        rows: int,
        held_out: int,
        callbacks: Sequence[Callback] = (),
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` raises if the run has lost processes that it needs."""
        self._config, self._method, self._run, self._tracker = config, method, run, tracker
        self._evaluates, self._peak_memory = held_out > 0, peak_memory
        self._callbacks, self._check, self._ends_early = callbacks, check, False
        self._cursor = Cursor(rows, config.seed, run.state.epoch, run.state.offset)
        self.step = self._saved_step = self._whole_step = run.state.step  # the last save may not be whole yet
        self._mid_update = False  # if so, the weights belong to no step and must not be saved
        self._saving = False  # if so, a save was cut short or failed, and is not tried again
        self._working_folder = Path.cwd()  # an environment may change it, and an export reads the model's path
        self._entry = Entry()  # what the current step has yet to log

    async def run(self) -> None:
        """Trains to the last step, then saves and exports.

        Cancelling it lets an update finish. However it stops, it saves its last whole step if it can.
        """
        if self._run.resumes is not None:
            await compute(self._method.load, self._run.resumes)
        await self._publish()
        try:
            try:
                await self._close_step()  # step 0's evaluation, or one that was interrupted
                while self.step < self.last_step:
                    if not await self._take_step():
                        self._ends_early = True
                        await self._close_step()  # again, for what is due at a last step
            finally:
                await self._method.close()
            await uncancelled(self._save())
            await self._export(self._run.export)
        except (asyncio.CancelledError, Exception) as stop:
            await self._save_after(stop)
            raise

    @property
    def last_step(self) -> int:
        config = self._config
        if self._ends_early:
            return self.step
        if config.epoch_limit is None:
            return config.max_training_steps or 0
        last = self.step + self._method.batches_left(self._cursor, config.epoch_limit)
        return min(last, config.max_training_steps or last)

    async def _take_step(self) -> bool:
        """Trains on one batch, if there is one. Returns whether the run may go on."""
        started = time.perf_counter()
        try:
            with self._doing("sampling", self._method.waits_for):
                batch = await promptly_cancelled(self._method.collect(self._cursor, self.step + 1))
        except OutOfPrompts as error:
            if self.step == 0:
                raise
            logger.warning("the run ends, since %s", error)
            return False
        self._check()  # episodes that failed with their engines are played again, not counted
        await uncancelled(self._learn(batch, started))
        await self._close_step()
        return not await run_callbacks(self._callbacks, self._tracker.record.last)

    async def _learn(self, batch: Batch[Any], started: float) -> None:
        collected = time.perf_counter()
        self._mid_update, updates = True, self._method.updates
        try:
            with self._doing("training", lambda: "the learner"):
                metrics = await compute(self._method.update, batch, self.step + 1, self.last_step)
        except Exception:
            self._mid_update = self._method.updates != updates
            raise
        self.step, self._cursor, self._mid_update = self.step + 1, batch.cursor, False
        self._entry, trained = batch.entry | Entry(metrics), time.perf_counter()
        flops = metrics["perf/flops"] + batch.entry.metrics.get("perf/flops", 0)
        metrics = await self._publish()
        seconds = time.perf_counter() - started
        metrics |= {"timing/generate": collected - started, "timing/train": trained - collected, "timing/step": seconds}
        metrics |= {"timing/learner_idle": seconds - (trained - collected), "perf/peak_memory_gb": self._peak_memory()}
        self._entry |= Entry(metrics | {"perf/flops": flops, "perf/flops_per_second": flops / seconds})

    async def _publish(self) -> dict[str, float]:
        with self._doing("publishing", lambda: "the engines to take the weights"):
            return await self._method.publish(self.step)

    async def _close_step(self) -> None:
        """Evaluates, logs, exports and saves, as far as each is due.

        It logs before it saves, so that a checkpoint's step is always in the log.
        """
        if self._evaluation_due():
            with self._doing("evaluating", lambda: "the held-out episodes"):
                self._entry |= await promptly_cancelled(self._method.evaluate(self.step))
        self._log()
        last_asked_for = self.step >= self.last_step and self._config.export_path is not None
        due = self.step > 0 and (last_asked_for or _every(self._config.hf_save_interval, self.step))
        if due and (self.step > self._saved_step or not self._run.export_at(self.step).exists()):
            await self._export(self._run.export_at(self.step))
        if _every(self._config.ckpt_interval, self.step):
            await uncancelled(self._save(background=self._config.ckpt_in_background and self.step < self.last_step))
        elif not self._run.checkpoints.is_writing:
            await uncancelled(self._finish_save())  # which may have failed

    def _evaluation_due(self) -> bool:
        if not self._evaluates or self._tracker.has_evaluation(self.step):
            return False
        if self.step == 0:
            return self._config.eval_before_train
        return self.step >= self.last_step or _every(self._config.eval_interval, self.step)

    def _log(self) -> None:
        entry, self._entry = self._entry, Entry()
        self._tracker.log(self.step, self.last_step, entry)

    async def _save(self, *, prune: bool = True, background: bool = False) -> None:
        await self._finish_save()
        if self.step > self._saved_step:
            place = {"step": self.step, "epoch": self._cursor.epoch, "offset": self._cursor.offset}
            state, self._saving = self._run.state.model_copy(update=place), True

            def write(folder: Path) -> Writes:  # a checkpoint counts only once its step's episodes are kept too
                return [*self._method.save(folder, background=background), self._tracker.episodes_written]

            with self._doing("saving", lambda: f"the checkpoint in {self._run.path}"):
                await compute(self._run.checkpoints.save, state, write, prune=prune)
            self._saved_step, self._saving = self.step, False
        if not background:
            await self._finish_save()

    async def _finish_save(self) -> None:
        """Waits for a checkpoint that is being written in the background, and raises if that failed."""
        if self._saved_step > self._whole_step:
            step, self._saved_step = self._saved_step, self._whole_step
            with self._doing("saving", lambda: f"the checkpoint in {self._run.path}"):
                await asyncio.wrap_future(in_thread(self._run.checkpoints.wait))
            self._saved_step = self._whole_step = step

    async def _save_after(self, stop: BaseException) -> None:
        lost = any(isinstance(cause, LearnerLost) for cause in (stop, *stop.args))  # raised, or given to `cancel`
        with _logging_failure(self._saved_step):
            await self._finish_save()
        if not (self._mid_update or self._saving or lost):
            with _logging_failure(self.step):
                self._log()
                await self._save(prune=isinstance(stop, asyncio.CancelledError))  # after an error, older may be better

    async def _export(self, path: Path) -> None:
        def write() -> None:
            with contextlib.chdir(self._working_folder), storage.write_folder(path) as folder:
                self._method.export(folder)

        with self._doing("exporting", lambda: f"the model in {path}"):
            await uncancelled(compute(write))

    def _doing(self, activity: str, waits_for: Callable[[], str]) -> AbstractContextManager[None]:
        self._tracker.doing(activity)
        return naming_stalls(
            self._config.stall_seconds, f"after step {self.step} the run has been {activity}", waits_for
        )


@contextlib.contextmanager
def _logging_failure(step: int) -> Iterator[None]:
    """A failed save must not hide why the run stops."""
    try:
        yield
    except Exception as error:
        logger.error("step %d could not be saved: %s", step, error)


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
