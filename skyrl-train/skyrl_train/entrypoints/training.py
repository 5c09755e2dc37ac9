"""`rl`, `sft` and `dpo`: from a plan to a method, and through the loop."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from skyrl_train.assembly.checks import check_fit, open_parts
from skyrl_train.assembly.maker import Maker
from skyrl_train.assembly.methods import reinforcement, supervised
from skyrl_train.assembly.placed_parts import PlacedParts
from skyrl_train.assembly.plan import Plan
from skyrl_train.assembly.sizes import checkpoint_bytes
from skyrl_train.assembly.tinker_parts import TinkerParts
from skyrl_train.blocking import run_blocking
from skyrl_train.checkpoints.folders import write_config
from skyrl_train.checkpoints.run_folder import open_run_folder
from skyrl_train.entrypoints.result import RunResult
from skyrl_train.error import LearnerLost
from skyrl_train.methods.base import Method
from skyrl_train.tracking.tracker import track
from skyrl_train.trainer import Trainer

logger = logging.getLogger(__name__)

WATCH_SECONDS = 1.0


def run_training(plan: Plan[Any]) -> RunResult:
    config, parts = plan.config, open_parts(plan)
    with contextlib.ExitStack() as held:
        tinker = None
        if config.trainer.strategy == "tinker":
            tinker = held.enter_context(contextlib.closing(TinkerParts(parts)))
            parts.limit_context(tinker.context)
        check_fit(plan, parts)
        size = checkpoint_bytes(parts, plan.command)
        run = held.enter_context(open_run_folder(config, plan.command, plan.training.fingerprint, size))
        maker: Maker = tinker or PlacedParts(plan, parts, run.path, held)
        method: Method[Any] = (
            reinforcement(plan, parts, maker, run.path) if plan.command == "rl" else supervised(plan, parts, maker)
        )
        write_config(config, plan.command, run.path)
        logger.info("run folder: %s", run.path)
        if run.resumes is not None:
            logger.info("going on from %s", run.resumes)
        with track(config, run.path, run.state.step if run.resumes else None) as tracker:
            sizes = {"rows": len(plan.training), "held_out": len(plan.validation)}
            trainer = Trainer(config.trainer, method, run, tracker, maker.peak_memory_gb, **sizes)
            try:
                run_blocking(_while_whole(trainer.run(), maker.check))
            except (KeyboardInterrupt, LearnerLost):
                if saved := run.checkpoints.all():
                    logger.info("saved up to %s; the same command goes on from there", saved[-1])
                raise
    return RunResult(run.path, tracker.record.metrics)


async def _while_whole(work: Awaitable[None], check: Callable[[], None]) -> None:
    """A lost rank ends the run at once, even in the middle of a long rollout."""
    running = asyncio.current_task()
    assert running is not None

    async def watch() -> LearnerLost:
        try:
            while True:
                await asyncio.sleep(WATCH_SECONDS)
                check()
        except LearnerLost as loss:
            running.cancel(loss)  # so that no save is tried
            return loss

    watching = asyncio.create_task(watch())
    try:
        await work
    except asyncio.CancelledError:
        if watching.done():
            raise watching.result() from None
        raise
    finally:
        watching.cancel()
