"""The commands as functions. Each checks the config and the rows before it imports torch, which takes seconds."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

from skyrl_gym.rollout import Sampler
from skyrl_gym.streams import lasting_output
from skyrl_train.compute import compute
from skyrl_train.config import SkyRLConfig
from skyrl_train.entrypoints.keywords import with_keywords
from skyrl_train.entrypoints.result import RunResult
from skyrl_train.entrypoints.sampling import run_eval, run_synthesis
from skyrl_train.error import ConfigError
from skyrl_train.setup.plan import Plan, Settings, plan_conversations, plan_episodes, require_model
from skyrl_train.tracking.callbacks import Callback

type Dataset = Iterable[Any] | os.PathLike[str]
type Function = Callable[..., Any] | str  # or its name


def train(
    config: Settings | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    dataset: Dataset | None = None,
    eval_dataset: Dataset | None = None,
    reward_funcs: Function | Sequence[Function] | None = None,
    reward_weights: Sequence[float] | None = None,
    env: Function | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    choose_prompts: Function | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
) -> RunResult:
    """Trains with RL, as `skyrl-train rl` does. The same call again resumes the run.

    A keyword takes the place of the config's key for the same thing.

    Args:
        config: A `SkyRLConfig`, or a nested dict of its keys.
        model: A Hugging Face name, or a folder.
        dataset: The rows to train on: a `datasets.Dataset`, a list of dicts, or the names of sources.
        eval_dataset: Held-out rows, in the same forms.
        reward_funcs: Functions as TRL takes them, from a batch of `completions` to a number or None for each.
        reward_weights: A weight for each of those.
        env: An environment's class, or its name.
        tools: Functions that the model may call.
        choose_prompts: Says from a row and its `PromptHistory` whether to play it.
        callbacks: Each gets every step's metrics, and ends the run by returning True.
    """
    with with_keywords(
        config,
        model=model,
        dataset=dataset,
        eval_dataset=eval_dataset,
        callbacks=callbacks,
        reward_funcs=reward_funcs,
        reward_weights=reward_weights,
        env=env,
        tools=tools,
        choose_prompts=choose_prompts,
    ) as (config, given):
        return run_plan(plan_episodes("rl", config, given))


def sft(
    config: Settings | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    dataset: Dataset | None = None,
    eval_dataset: Dataset | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
) -> RunResult:
    """Trains on the assistant's messages in conversations, as `skyrl-train sft` does. See `train` for the keywords."""
    with with_keywords(config, model=model, dataset=dataset, eval_dataset=eval_dataset, callbacks=callbacks) as (
        config,
        given,
    ):
        return run_plan(plan_conversations("sft", config, given))


def dpo(
    config: Settings | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    dataset: Dataset | None = None,
    eval_dataset: Dataset | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
) -> RunResult:
    """Trains on pairs of a chosen and a rejected reply, as `skyrl-train dpo` does. See `train` for the keywords."""
    with with_keywords(config, model=model, dataset=dataset, eval_dataset=eval_dataset, callbacks=callbacks) as (
        config,
        given,
    ):
        return run_plan(plan_conversations("dpo", config, given))


def evaluate(
    config: Settings | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    dataset: Dataset | None = None,
    eval_dataset: Dataset | None = None,
    reward_funcs: Function | Sequence[Function] | None = None,
    reward_weights: Sequence[float] | None = None,
    env: Function | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
) -> RunResult:
    """Scores a model, a run's checkpoints or an endpoint, as `skyrl-train eval` does.

    The keywords are those of `train`. It scores `eval_dataset`, or without one `dataset`.
    """
    rows = dataset if eval_dataset is None else eval_dataset
    with (
        with_keywords(
            config,
            model=model,
            eval_dataset=rows,
            callbacks=callbacks,
            reward_funcs=reward_funcs,
            reward_weights=reward_weights,
            env=env,
            tools=tools,
        ) as (config, given),
        lasting_output(),
    ):
        return run_eval(plan_episodes("eval", config, given))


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
