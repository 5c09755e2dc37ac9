"""Defines the `GeneratorInterface`, and turns public SkyRL's flat `GeneratorOutput` into trajectories."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NotRequired, TypedDict

from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.rollout import ChatFormat, Context, Failure, Sample, SamplingParams, Trajectory, Turn
from skyrl_train.error import TrainingError

__all__ = ["BatchMetadata", "GeneratorInput", "GeneratorInterface", "GeneratorOutput", "TrajectoryID"]


class GeneratorOutput(TypedDict):
    prompt_token_ids: list[list[int]]
    response_ids: list[list[int]]  # replies, and the observations between them
    rewards: list[float] | list[list[float]]  # for each episode, or for each id of its response
    loss_masks: list[list[int]]  # 1 for the ids that were sampled
    stop_reasons: NotRequired[list[str] | None]
    rollout_logprobs: NotRequired[list[list[float]] | None]
    rollout_metrics: NotRequired[dict[str, Any] | None]


_NEEDED = ("prompt_token_ids", "response_ids", "rewards", "loss_masks")


def to_trajectories(
    output: Mapping[str, Any], prompts: Sequence[ConversationType], chat: ChatFormat
) -> list[Trajectory]:
    columns = []
    for name in (*_NEEDED, "stop_reasons", "rollout_logprobs"):
        column = output.get(name)
        if column is None and name not in _NEEDED:
            column = [None] * len(prompts)
        if column is None or len(column) != len(prompts):
            raise TrainingError(f"the generator's '{name}' must have an entry for each of the {len(prompts)} prompts")
        columns.append(column)
    return [_trajectory(chat, prompt, *entries) for prompt, *entries in zip(prompts, *columns, strict=True)]


def _trajectory(
    chat: ChatFormat,
    prompt: ConversationType,
    prompt_ids: Sequence[int],
    ids: Sequence[int],
    rewards: Any,
    mask: Sequence[int],
    stop_reason: str | None,
    logprobs: Sequence[float] | None,
) -> Trajectory:
    """Turns one episode of a `GeneratorOutput` into a trajectory.

    Each run of sampled ids is a turn. Logprobs that were not given are NaN.
    """
    if isinstance(rewards, Real) or rewards is None:
        reward = math.nan if rewards is None else float(rewards)
        rewards = [0.0] * (len(ids) - 1) + [reward]
    logprobs = [math.nan] * len(ids) if logprobs is None else logprobs
    if not len(ids) == len(mask) == len(logprobs) or len(rewards) != max(len(ids), 1) or not set(mask) <= {0, 1}:
        raise TrainingError(
            "the generator's loss_masks (of 0 and 1), logprobs and token rewards must match its response_ids"
        )
    if not len(prompt_ids):
        raise TrainingError("the generator's prompt_token_ids has an empty prompt")
    trajectory, pending, start = Trajectory(messages=list(prompt)), list(prompt_ids), 0
    turns = trajectory.turns
    for sampled, run in itertools.groupby(mask):
        span = slice(start, start := start + len(list(run)))
        trajectory.messages.append({"role": "assistant" if sampled else "user", "content": chat.reply_text(ids[span])})
        if not sampled:
            pending += ids[span]
            continue
        kept = len(prompt_ids) + span.start - len(pending)
        cut = stop_reason == "length" and not any(mask[start:])
        reply = Sample(list(ids[span]), list(logprobs[span]), [0] * len(ids[span]), "length" if cut else "stop")
        turns.append(Turn(Context(pending, len(turns) - 1 if turns else None, kept), reply))
        pending = []
    if not turns:  # all masked: it still counts in its group's baseline
        turns.append(Turn(Context(prompt_ids), Sample([], [], [], "stop")))
    # A reward belongs to the last turn that began at or before it.
    starts = [0, *(len(turn.context) - len(prompt_ids) for turn in turns[1:]), len(rewards)]
    if not all(map(math.isfinite, rewards)):
        trajectory.ended_by, trajectory.failure = "failure", Failure("reward", "the reward is not a finite number")
        return trajectory
    for turn, first, stop in zip(turns, starts, starts[1:], strict=False):
        turn.reward = math.fsum(rewards[first:stop])
    trajectory.success = turns[-1].reward > 0
    return trajectory


@dataclass(frozen=True)
class TrajectoryID:
    instance_id: str  # the row; a group's episodes share it
    repetition_id: int


@dataclass(frozen=True)
class BatchMetadata:
    global_step: int
    training_phase: Literal["train", "eval"]


class GeneratorInput(TypedDict):
    """The batch that a generator is asked to run.

    The lists have an entry for each episode, so a prompt is there once for each of its samples.
    """

    prompts: list[ConversationType]
    env_classes: list[str]
    env_extras: list[dict[str, Any]]
    sampling_params: SamplingParams  # with the model's end-of-turn ids, and no seed
    seeds: list[int]  # sample with these, and a run can be repeated
    trajectory_ids: list[TrajectoryID]
    batch_metadata: BatchMetadata


class GeneratorInterface(ABC):
    @abstractmethod
    async def generate(self, input_batch: GeneratorInput) -> Sequence[Trajectory] | GeneratorOutput:
        """One trajectory for each prompt, in the same order. An episode that cannot be scored has a `failure`."""
