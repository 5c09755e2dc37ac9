"""The runner, which turns a task file and rows of data into trajectories."""

import asyncio
import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

from skyrl_agent.config.reading import TaskSource
from skyrl_agent.episode.policy import Policy, TokenPolicy, with_template_kwargs
from skyrl_agent.episode.result import Result
from skyrl_agent.job import EpisodeJob
from skyrl_agent.plan import Plan
from skyrl_gym.data import Row
from skyrl_gym.error import ConfigError, DataError
from skyrl_gym.isolation import Remote, Workers
from skyrl_gym.rollout import ChatFormat, Sampler, SamplingParams, Trajectory, derive_seed

_NO_REAL_CONTEXT = 10**8  # transformers gives a huge length where it knows none


class AutoAgentRunner:
    """Runs and grades the episodes of a task file with a given model.

    The dispatcher's concurrency limits are shared by all the calls that are under way.
    """

    def __init__(self, plan: Plan, policy: Policy, context: int | None = None) -> None:
        """Prepares to run `plan` with `policy`. `context` is the model's context length, in tokens."""
        limits = plan.recipe.limits.within(context)
        self._plan, self._recipe = plan, replace(plan.recipe, limits=limits)
        self._policy = with_template_kwargs(policy, limits.chat_template_kwargs)
        self._dispatcher, self._played = plan.dispatcher(), 0
        self._own_workers = plan.workers(usually=0)  # they start when first needed, and end with the runner

    @classmethod
    def from_task(
        cls, task_yaml: TaskSource, infer_engine: Sampler | Policy, tokenizer: Any = None, overrides: Iterable[str] = ()
    ) -> "AutoAgentRunner":
        """Builds a runner from a task file and a model.

        `infer_engine` is a skyrl-gym `Sampler` with its transformers tokenizer, or a `ChatApi`, which needs none.
        """
        plan = Plan(task_yaml, overrides)
        if isinstance(infer_engine, Policy):
            return cls(plan, infer_engine)
        policy = token_policy(infer_engine, tokenizer, plan.file.generator.retokenize_chat_history)
        stated = getattr(tokenizer, "model_max_length", _NO_REAL_CONTEXT)
        return cls(
            plan, policy, None if plan.file.generator.max_sequence_length or stated >= _NO_REAL_CONTEXT else stated
        )

    async def run(self, batch: Sequence[Row | Mapping[str, Any]] | Mapping[str, Any]) -> list[Trajectory]:
        """Runs an episode for each entry of `batch`, and returns their trajectories in the same order.

        `batch` holds rows, or is skyrl-train's `GeneratorInput`.
        """
        if isinstance(batch, Mapping):
            entries = zip(batch["prompts"], batch["env_extras"], batch["seeds"], strict=True)
            episodes = [
                (Row(prompt, None, extras, "the trainer's batch"), replace(batch["sampling_params"], seed=seed))
                for prompt, extras, seed in entries
            ]
        else:
            rows = [self._as_row(one, f"entry {at}") for at, one in enumerate(batch)]
            episodes = [(row, self._next_params()) for row in rows]
        async with asyncio.TaskGroup() as group:  # when cancelled, it waits until every runtime is closed
            playing = [group.create_task(self.play(*episode)) for episode in episodes]
        return [task.result().trajectory for task in playing]

    @overload
    async def play(self, row: Row, params: SamplingParams | None = None) -> Result: ...

    @overload
    async def play(self, row: Mapping[str, Any], params: SamplingParams | None = None) -> Result: ...

    async def play(self, row: Row, params: SamplingParams | None = None) -> Result:  # type: ignore[misc]
        """Runs and grades one episode, on a row or a dict of columns.

        The result holds its trajectory and what it submitted.
        """
        row, params, attempt = self._as_row(row, "the row"), params or self._next_params(), 0
        workers = None if self._recipe.limits.env_workers == 0 else Workers.current() or self._own_workers
        while True:
            attempt += 1
            remote = None if workers is None else functools.partial(Remote, workers, self._plan.for_workers, attempt)
            job = EpisodeJob(self._recipe, self._policy, copy.deepcopy(row), params, remote)
            await self._dispatcher.dispatch(job)
            if not job.diverged:
                return job.result

    def _as_row(self, given: object, origin: str) -> Row:
        if isinstance(given, Row):
            return given
        if not isinstance(given, Mapping):
            raise DataError(f"{origin} must be a Row or a dict of columns, not {type(given).__name__}")
        return self._plan.row(given, origin)

    def _next_params(self) -> SamplingParams:
        self._played += 1
        limits = self._recipe.limits
        return replace(limits.sampling(training=True), seed=derive_seed(limits.seed, self._played))


def token_policy(sampler: Sampler, tokenizer: Any, retokenize_chat_history: bool) -> TokenPolicy:
    if tokenizer is None:
        raise ConfigError("a sampler needs its tokenizer")
    ends = getattr(sampler, "end_ids", None)
    return TokenPolicy(sampler, ChatFormat(tokenizer, end_ids=ends, retokenize_chat_history=retokenize_chat_history))
