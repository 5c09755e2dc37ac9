"""Asks a generator for groups of episodes, and checks what comes back."""

import asyncio
import collections
import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING

from skyrl_gym.data import Row
from skyrl_gym.rollout import ChatFormat, Failure, SamplingParams, Trajectory, derive_seed
from skyrl_train.config.generator import SamplingConfig
from skyrl_train.dataset.prompts import Prompts
from skyrl_train.error import TrainingError
from skyrl_train.generators.base import BatchMetadata, GeneratorInput, GeneratorInterface, TrajectoryID, to_trajectories

if TYPE_CHECKING:
    from skyrl_train.rollout.rewards import Rewards

SHOWN_CAUSES = 8
_PASSING = ("environment", "timeout", "sampler")  # kinds of failure that may not come again


@dataclass(frozen=True)
class Group:
    """The episodes of one row."""

    row: Row
    trajectories: Sequence[Trajectory]
    retried: int = 0  # episodes that were run again

    @property
    def env_class(self) -> str:
        assert self.row.env_class is not None
        return self.row.env_class

    @property
    def scored(self) -> list[Trajectory]:
        return [trajectory for trajectory in self.trajectories if trajectory.failure is None]

    @property
    def rewards(self) -> list[float]:
        return [reward for trajectory in self.trajectories if (reward := trajectory.reward) is not None]

    @property
    def length(self) -> int:
        """The group's length, in sampled tokens."""
        return sum(len(turn.reply.ids) for trajectory in self.trajectories for turn in trajectory.turns)

    @property
    def uniform(self) -> bool:
        """Whether no episode did better than another."""
        return len(set(self.rewards)) < 2


@dataclass(frozen=True)
class GroupSource:
    generator: GeneratorInterface
    chat: ChatFormat
    prompts: Prompts
    sampling: SamplingConfig
    group_size: int
    timeout: float | None = None  # seconds
    retries: int = 0
    rewards: "Rewards | None" = None

    async def roll_out(
        self, indices: Sequence[int], seed: int, metadata: BatchMetadata
    ) -> tuple[list[Group], dict[str, float]]:
        """A group for each row, and the generator's own metrics."""
        return await self.play([(index, seed) for index in indices], metadata)

    async def play(
        self, seeded: Sequence[tuple[int, int]], metadata: BatchMetadata
    ) -> tuple[list[Group], dict[str, float]]:
        """As `roll_out`, for rows that each come with a seed. A retry keeps its seed, so failing favours no reply."""
        size = self.group_size
        episodes = [(TrajectoryID(str(index), sample), seed) for index, seed in seeded for sample in range(size)]
        rows, trajectories, metrics = await self._generate(episodes, metadata)
        retried = [0] * len(seeded)
        for _ in range(self.retries):
            if again := [at for at, each in enumerate(trajectories) if each.failure and each.failure.kind in _PASSING]:
                _, replayed, _ = await self._generate([episodes[at] for at in again], metadata)
                for at, trajectory in zip(again, replayed, strict=True):
                    trajectories[at] = trajectory
                    retried[at // size] += 1
        if self.rewards is not None:
            groups = [*itertools.batched(zip(rows, trajectories, strict=True), size)]
            trajectories, logged = await self.rewards.score(groups, self.chat, metadata)
            metrics |= logged
        starts = range(0, len(rows), size)
        return [Group(rows[at], trajectories[at : at + size], retried[at // size]) for at in starts], metrics

    async def _generate(
        self, episodes: Sequence[tuple[TrajectoryID, int]], metadata: BatchMetadata
    ) -> tuple[list[Row], list[Trajectory], dict[str, float]]:
        names = [name for name, _ in episodes]
        rows = [copy.deepcopy(self.prompts[int(name.instance_id)]) for name in names]  # a generator may change them
        generating = self.generator.generate(
            GeneratorInput(
                prompts=[row.prompt for row in rows],
                env_classes=[str(row.env_class) for row in rows],
                env_extras=[row.extras for row in rows],
                sampling_params=self.sampling_params(),
                seeds=[derive_seed(seed, name.instance_id, name.repetition_id) for name, seed in episodes],
                trajectory_ids=names,
                batch_metadata=metadata,
            )
        )
        try:
            async with (deadline := asyncio.timeout(self.timeout)):
                output = await generating
        except TimeoutError:
            if not deadline.expired():
                raise
            late = f"{type(self.generator).__name__}.generate took over {self.timeout:g} s (generator.batch_timeout)"
            raise TrainingError(f"{late} on {len(rows)} episodes, the first of {rows[0].origin}") from None
        metrics = {}
        if isinstance(output, Mapping):
            given = output.get("rollout_metrics") or {}
            metrics = {str(key): float(value) for key, value in given.items() if isinstance(value, Real)}
            output = to_trajectories(output, [row.prompt for row in rows], self.chat)
        if not isinstance(output, Sequence) or [type(each) for each in output] != [Trajectory] * len(rows):
            raise TrainingError(f"the generator must return a GeneratorOutput, or {len(rows)} trajectories")
        return rows, [*map(_checked, output)], metrics

    def sampling_params(self) -> SamplingParams:
        return SamplingParams(
            max_tokens=self.sampling.max_generate_length,
            temperature=self.sampling.temperature,
            top_k=self.sampling.top_k if self.sampling.top_k > 0 else None,
            top_p=self.sampling.top_p,
            stop=self.sampling.stop,
            stop_token_ids=(*self.sampling.stop_token_ids, *self.chat.end_ids),
        )


def _checked(trajectory: Trajectory) -> Trajectory:
    """Marks a trajectory as failed if a reward is not finite, which a user's generator may hand over."""
    if trajectory.failure or all(math.isfinite(turn.reward) for turn in trajectory.turns):
        return trajectory
    failure = Failure("reward", "the reward is not a finite number")
    return replace(trajectory, ended_by="failure", failure=failure, success=False)


def is_cut_off(trajectory: Trajectory) -> bool:
    return any(turn.reply.stop_reason == "length" for turn in trajectory.turns)


def first_reply(trajectory: Trajectory) -> int:
    """Where in its messages the prompt ends. A prompt may hold worked examples, so it counts from the end."""
    replies = [at for at, message in enumerate(trajectory.messages) if message.get("role") == "assistant"]
    return replies[-len(trajectory.turns) :][0] if replies and trajectory.turns else len(trajectory.messages)


def describe_failures(groups: Iterable[Group], among: int | None = None) -> str | None:
    """Sums up the failed episodes, with a line for each of the commonest causes, or gives None if there are none.

    For example: "3 of 8 episodes failed; the commonest cause (2 times, first at a.jsonl, line 4): ...".
    """
    episodes = [(trajectory.failure, group.row) for group in groups for trajectory in group.trajectories]
    causes = collections.Counter(failure.message for failure, _ in episodes if failure)
    if not causes:
        return None
    lines: list[str] = []
    for cause, count in causes.most_common(SHOWN_CAUSES):
        origin = next(row.origin for failure, row in episodes if failure and failure.message == cause)
        lines.append(f"{'another' if lines else 'the commonest'} cause ({count} times, first at {origin}): {cause}")
    return f"{causes.total()} of {among or len(episodes)} episodes failed; " + "\n  ".join(lines)
