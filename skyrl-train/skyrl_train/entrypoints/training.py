"""Runs `rl`, `sft` and `dpo`: sets the run up, builds its method, and hands that to the loop."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skyrl_train.cancellation import run_blocking
from skyrl_train.checkpoints.folders import START_ANEW, folder_of, write_config
from skyrl_train.checkpoints.run_folder import RunFolder, open_run_folder
from skyrl_train.compute import older_objects_frozen
from skyrl_train.dataset.prompts import Prompts
from skyrl_train.entrypoints.result import RunResult
from skyrl_train.error import EnginesLost, Error, LearnerLost
from skyrl_train.evaluation.evaluator import Evaluator
from skyrl_train.methods.base import Method
from skyrl_train.methods.distillation import Teachers
from skyrl_train.methods.logprob_check import LogprobGapCheck
from skyrl_train.methods.policy_update import PolicyUpdate
from skyrl_train.methods.rl import Reinforcement
from skyrl_train.methods.supervised import Supervised
from skyrl_train.rollout.groups import GroupSource
from skyrl_train.setup.context import RunContext
from skyrl_train.setup.memory import checkpoint_bytes
from skyrl_train.setup.plan import Plan, hosting_environments
from skyrl_train.setup.run import Learners, Resources, Sampling, check_run, settle_run, start_learners, start_sampling
from skyrl_train.setup.teachers import reach_teachers, teachers_of
from skyrl_train.tracking.notices import CODE_CHANGED, RESTARTED, SETTINGS_CHANGED, idle_notice
from skyrl_train.tracking.record import Record
from skyrl_train.tracking.tracker import track
from skyrl_train.trainer import Trainer

logger = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
_LOSSES = (LearnerLost, EnginesLost)


def run_training(plan: Plan[Any]) -> RunResult:
    config, (models, layout) = plan.config, check_run(plan)
    with hosting_environments(plan), contextlib.ExitStack() as hardware, contextlib.ExitStack() as held:
        context, resources = settle_run(plan, models, layout, folder_of(config, plan.command), hardware)
        size, code = checkpoint_bytes(config, models), plan.code_digests()
        run = held.enter_context(open_run_folder(config, plan.command, plan.training.fingerprint, size, code))
        held.enter_context(hardware)  # so that it is given back before the folder's last upload
        try:
            step, record = _train_with_restarts(plan, context.on_date(run.state.date), resources, run)
        except (KeyboardInterrupt, *_LOSSES):
            if saved := run.checkpoints.all():
                logger.info("saved up to %s; the same command goes on from there", saved[-1])
            raise
    _say_what_was_not_trained(run, step, record)
    return RunResult(folder_of(config, plan.command), record.read_metrics())


@dataclass(frozen=True)
class _Started:
    """A method on learners and engines that have loaded."""

    method: Method[Any]
    learners: Learners
    sampling: Sampling | None = None


def _train_with_restarts(
    plan: Plan[Any], context: RunContext, resources: Resources, run: RunFolder
) -> tuple[int, Record]:
    """Trains to the end. On Ray, a run that loses processes starts them all again from its last checkpoint.

    So a restart is an ordinary resume, and no engine or worker can hold anything of the steps that were lost.
    """
    ray, restarts, has_loaded = resources.ray, 0, False
    limit = 0 if ray is None else plan.config.trainer.placement.max_restarts
    while True:
        try:
            with contextlib.ExitStack() as held:
                if restarts and ray is not None:
                    ray.restart()
                started, has_loaded = _start(plan, context, resources, run, held), True
                return _train(plan, started, run, restarted=restarts > 0, may_restart=restarts < limit)
        except _LOSSES as loss:
            before, run = run, run.at_last_checkpoint()
            restarts = restarts + 1 if run is before else 1
            if restarts > limit or not has_loaded:  # what cannot even load once would fail the same way again
                if limit and has_loaded:
                    logger.warning("%d restarts reached no newer checkpoint (trainer.placement.max_restarts)", limit)
                raise
            logger.warning("%s\nrestart %d of %d, from step %d", loss, restarts, limit, run.state.step)


def _start(
    plan: Plan[Any], context: RunContext, resources: Resources, run: RunFolder, held: contextlib.ExitStack
) -> _Started:
    wait_for_learners = start_learners(context, resources, run.path, held)
    if plan.command != "rl":
        learners = wait_for_learners()
        models = learners.by_role["policy"], learners.by_role.get("ref")
        return _Started(
            Supervised(plan.config.trainer, *models, context.chat, plan.training, plan.validation), learners
        )
    wait_for_sampling = start_sampling(plan, context, resources, run.path, held)
    served, learners = reach_teachers(context), wait_for_learners()
    sampling, teachers = wait_for_sampling(learners.by_role["policy"]), teachers_of(context, learners.by_role, served)
    return _Started(build_rl(plan, context, learners, sampling, run.path, teachers), learners, sampling)


def _train(
    plan: Plan[Any], started: _Started, run: RunFolder, *, restarted: bool, may_restart: bool
) -> tuple[int, Record]:
    """Runs the loop from where `run` starts. Returns the last step and the run's record."""

    def check() -> None:
        started.learners.check()
        if may_restart and started.sampling is not None:  # otherwise it goes on for as long as any engine is left
            started.sampling.check()

    config = plan.config
    write_config(config, plan.command, run.path)
    logger.info("run folder: %s", run.path)
    if run.resumes is not None:
        logger.info("going on from %s", run.resumes)
    with track(config, run.path, run.state.step if run.resumes else None) as tracker:
        given = {"rows": len(plan.training), "held_out": len(plan.validation)}
        memory, callbacks = started.learners.peak_memory_gb, plan.given.callbacks
        trainer = Trainer(
            config.trainer, started.method, run, tracker, memory, **given, callbacks=callbacks, check=check
        )
        marks = {CODE_CHANGED: run.changed_code, SETTINGS_CHANGED: run.changed_settings, RESTARTED: restarted}
        tracker.mark(run.state.step + 1, filter(marks.get, marks))
        # A run with its learner in this process has small steps, and would only pay for the collection.
        with older_objects_frozen() if started.learners.connections else contextlib.nullcontext():
            run_blocking(_while_whole(trainer.run(), check), takes_calls=plan.takes_calls)
    return trainer.step, tracker.record


def _say_what_was_not_trained(run: RunFolder, step: int, record: Record) -> None:
    """It comes last, so that it stands beside the scores."""
    if notice := idle_notice(record):
        logger.warning("%s", notice)
    if run.resumes is not None and step == run.state.step:
        old = f" The code in {run.changed_code} has changed, and the model and its scores are the old code's."
        logger.warning(
            "nothing was trained: the run had finished at step %d.%s %s; to go on, raise trainer.max_training_steps "
            "or trainer.epochs",
            *(step, old if run.changed_code else "", START_ANEW),
        )


def build_rl(
    plan: Plan[Prompts],
    context: RunContext,
    learners: Learners,
    sampling: Sampling,
    folder: Path,
    teachers: Teachers | None = None,
) -> Reinforcement:
    config, trainer, generator, models = plan.config, plan.config.trainer, plan.config.generator, learners.by_role
    retries = min(trainer.max_staleness, 1) if trainer.episode_retries is None else trainer.episode_retries
    source = functools.partial(GroupSource, sampling.generator, context.chat, timeout=generator.batch_timeout)
    training = source(
        plan.training,
        generator.sampling_params,
        generator.n_samples_per_prompt,
        retries=retries,
        rewards=plan.rewards(plan.training),
    )
    held_out = source(
        plan.validation,
        generator.eval_sampling_params,
        generator.eval_n_samples_per_prompt,
        rewards=plan.rewards(plan.validation),
    )
    held_out_kl = None
    if teachers is not None and not plan.validation.has_rewards:
        held_out_kl = functools.partial(teachers.evaluate, temperature=generator.eval_sampling_params.temperature)
    evaluator = Evaluator(held_out, trainer.eval_batch_size, trainer.seed, folder, more_metrics=held_out_kl)
    gap_check = LogprobGapCheck(trainer.logprob_gap, float32=context.exact, fp8=context.samples_in_fp8)
    update = PolicyUpdate(config, models["policy"], models.get("ref"), models.get("critic"), gap_check, teachers)
    cost = models["policy"].cost
    return Reinforcement(
        config, sampling.engine, sampling.weight_sync, training, evaluator, update, cost, plan.chooser()
    )


async def _while_whole(work: Awaitable[None], check: Callable[[], None]) -> None:
    """Awaits the work while it watches the run's processes.

    A loss ends the work at once, even in the middle of a long rollout.
    """
    running = asyncio.current_task()
    assert running is not None

    async def watch() -> Error:
        try:
            while True:
                await asyncio.sleep(WATCH_SECONDS)
                check()
        except _LOSSES as loss:
            running.cancel(loss)  # so that no save is tried without the learners
            return loss

    watching = asyncio.create_task(watch())
    try:
        await work
    except (asyncio.CancelledError, Error) as stop:
        if running.cancelling() <= watching.done():  # nobody else has asked the run to stop
            if watching.done():
                raise watching.result() from None
            if not isinstance(stop, _LOSSES):
                check()  # a loss may be the cause, as of a step in which nothing was scored
        elif isinstance(stop, _LOSSES):  # a signal that ends the whole job must not look like a reason to restart
            logger.error("%s", stop)
            raise asyncio.CancelledError from stop
        raise
    finally:
        watching.cancel()
