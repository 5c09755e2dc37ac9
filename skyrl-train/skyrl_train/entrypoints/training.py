"""`rl`, `sft` and `dpo`: from a plan to a method, and through the loop."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from skyrl_train.algorithms.estimators import ESTIMATORS
from skyrl_train.algorithms.policy_loss import POLICY_LOSSES
from skyrl_train.checkpoints.folders import write_config
from skyrl_train.checkpoints.run_folder import open_run_folder
from skyrl_train.config import SkyRLConfig
from skyrl_train.entrypoints.blocking import RunResult, run_blocking
from skyrl_train.entrypoints.maker import Maker
from skyrl_train.entrypoints.methods import reinforcement, supervised
from skyrl_train.entrypoints.parts import Parts
from skyrl_train.entrypoints.plan import Plan
from skyrl_train.entrypoints.roles import has_critic, has_reference
from skyrl_train.entrypoints.sizes import checkpoint_bytes
from skyrl_train.entrypoints.spread import Spread, check_spread
from skyrl_train.entrypoints.tinker_parts import TinkerParts, check_offered
from skyrl_train.error import ConfigError, LearnerLost
from skyrl_train.methods.base import Method
from skyrl_train.methods.correction import correction_of
from skyrl_train.tracking.tracker import track
from skyrl_train.trainer import Trainer

logger = logging.getLogger(__name__)

WATCH_SECONDS = 1.0


def run_training(plan: Plan[Any]) -> RunResult:
    config, parts = plan.config, _open_parts(plan)
    with contextlib.ExitStack() as held:
        tinker = None
        if config.trainer.strategy == "tinker":
            tinker = held.enter_context(contextlib.closing(TinkerParts(parts)))
            parts.limit_context(tinker.context)
        _check_fit(plan, parts)
        size = checkpoint_bytes(parts, plan.command)
        run = held.enter_context(open_run_folder(config, plan.command, plan.training.fingerprint, size))
        maker: Maker = tinker or Spread(parts, plan.command, run.path, held)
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


def check_against_model(plan: Plan[Any]) -> Parts:
    """All that can be checked without loading weights or asking a server."""
    _check_fit(plan, parts := _open_parts(plan))
    return parts


def _open_parts(plan: Plan[Any]) -> Parts:
    if plan.command == "rl":
        _check_algorithm(plan.config)
    parts = Parts(plan.config)
    if plan.config.trainer.strategy == "tinker":
        check_offered(plan.config, plan.command)
        parts.limit_context(None)
    else:
        check_spread(parts, plan.command)
    return parts


def _check_fit(plan: Plan[Any], parts: Parts) -> None:
    room = parts.prompt_room if plan.command == "rl" else parts.model.config.max_position_embeddings
    for rows in (plan.training, plan.validation):
        rows.fit(parts.chat, plan.config.trainer.max_prompt_length, room)
    if has_reference(plan.config, plan.command):
        logger.debug("reference: %s", parts.reference_source.path)
    if has_critic(plan.config, plan.command):
        logger.debug("critic: %s", parts.critic_source.path)


def _check_algorithm(config: SkyRLConfig) -> None:
    algorithm, sampling = config.trainer.algorithm, config.generator.sampling_params
    group_size, estimator = config.generator.n_samples_per_prompt, ESTIMATORS[algorithm.advantage_estimator]
    if POLICY_LOSSES[algorithm.policy_loss_type].scope == "pair":
        raise ConfigError(f"the loss '{algorithm.policy_loss_type}' needs pairs; run `skyrl-train dpo`")
    correction_of(config.trainer)
    needs = {estimator.name: estimator.min_group_size, "dynamic sampling": 2 if algorithm.dynamic_sampling.type else 1}
    for name, needed in needs.items():
        if group_size < needed:
            raise ConfigError(
                f"{name} compares the episodes of a prompt, so generator.n_samples_per_prompt "
                f"must be at least {needed}, not {group_size}"
            )
    if sampling.temperature == 0 or sampling.top_k == 1:
        raise ConfigError(
            "generator.sampling_params is greedy (temperature 0 or top_k 1), so the policy never explores"
        )
    if (algorithm.overlong_buffer.len or 0) > sampling.max_generate_length:
        raise ConfigError("trainer.algorithm.overlong_buffer.len is over generator.sampling_params.max_generate_length")
