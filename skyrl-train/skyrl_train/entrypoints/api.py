"""The commands as functions. Each checks the config and the rows before it imports torch, which takes seconds."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from skyrl_gym.rollout import Sampler
from skyrl_gym.streams import lasting_output
from skyrl_train.compute import compute
from skyrl_train.config import SkyRLConfig
from skyrl_train.entrypoints.result import RunResult
from skyrl_train.entrypoints.sampling import run_eval, run_synthesis
from skyrl_train.error import ConfigError
from skyrl_train.setup.plan import Plan, Settings, plan_conversations, plan_episodes, require_model


def train(config: Settings) -> RunResult:
    """Trains with RL, as `skyrl-train rl` does. Calling it again with the same config resumes the run."""
    return run_plan(plan_episodes("rl", config))


def sft(config: Settings) -> RunResult:
    """Trains on the assistant's messages in conversations, as `skyrl-train sft` does."""
    return run_plan(plan_conversations("sft", config))


def dpo(config: Settings) -> RunResult:
    """Trains on pairs of a chosen and a rejected reply, as `skyrl-train dpo` does."""
    return run_plan(plan_conversations("dpo", config))


def evaluate(config: Settings) -> RunResult:
    """Scores a model, a run's checkpoints or an endpoint, as `skyrl-train eval` does."""
    with lasting_output():
        return run_eval(plan_episodes("eval", config))


def synthesize(config: Settings) -> RunResult:
    """Samples episodes and keeps the good ones as data for `sft`, as `skyrl-train synthesize` does."""
    with lasting_output():
        return run_synthesis(plan_episodes("synthesize", config))


@contextlib.asynccontextmanager
async def open_engine(config: SkyRLConfig) -> AsyncIterator[tuple[Sampler, Any, int]]:
    """A sampler of `trainer.policy.model.path`, its tokenizer, and the most tokens that a sequence may have."""
    require_model(config)
    if config.generator.backend != "native" or config.generator.remote_inference_engine_urls:
        raise ConfigError("only the native engine runs without a trainer; evaluate a server through its OpenAI API")
    from skyrl_train.setup.context import open_context
    from skyrl_train.setup.engines import build_native_engine
    from skyrl_train.setup.learners import build_plain

    context = open_context(config)
    engine, longest = build_native_engine(context), context.rollout_config.generator.max_sequence_length
    assert longest is not None
    await engine.update_weights((await compute(build_plain, context, "policy", trains=False)).weights(), 0)
    try:
        yield engine, context.chat.tokenizer, longest
    finally:
        await engine.sleep()


def run_plan(plan: Plan[Any]) -> RunResult:
    from skyrl_train.entrypoints.training import run_training

    with lasting_output():
        return run_training(plan)


def dry_run(plan: Plan[Any]) -> None:
    from skyrl_train.entrypoints.dry_run import print_plan

    print_plan(plan)
