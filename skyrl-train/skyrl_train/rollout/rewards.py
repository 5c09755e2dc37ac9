"""Scores a batch of episodes with reward functions of the kind that TRL's `GRPOTrainer` takes."""

import collections
import copy
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from skyrl_gym.data import Row
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.isolation import DeadlineError
from skyrl_gym.pictures import model_ids
from skyrl_gym.rollout import ChatFormat, Failure, Trajectory, describe
from skyrl_gym.tools import split_calls
from skyrl_train.generators.base import BatchMetadata
from skyrl_train.rollout.groups import first_reply
from skyrl_train.rollout.reward_function import RewardFunction, TrainerState
from skyrl_train.tracking.episodes import text_alone

type _Episode = tuple[Row, Trajectory]


@dataclass(frozen=True)
class Rewards:
    """Adds the functions' weighted values to each episode's last turn, and keeps each value as a part."""

    functions: Sequence[RewardFunction]
    columns: Collection[str]  # a row that lacks one gives None
    unscored_envs: Collection[str]  # that have no reward and no verdict of their own
    timeout: float  # seconds for each call
    max_steps: int
    has_ids: bool  # an endpoint gives none

    async def score(
        self, groups: Sequence[Sequence[_Episode]], chat: ChatFormat, metadata: BatchMetadata
    ) -> tuple[list[Trajectory], dict[str, float]]:
        """The groups' trajectories with their rewards, and the metrics that the functions logged."""
        playable = [[(row, each) for row, each in group if each.turns and not each.failure] for group in groups]
        state = TrainerState(metadata.global_step - (metadata.training_phase == "train"), self.max_steps)
        batch = _Batch(self, chat, state, [group for group in playable if group])
        for function in self.functions:
            await batch.apply(function)
        scored = [batch.finished(row, trajectory) for group in groups for row, trajectory in group]
        return scored, {name: fmean(values) for name, values in batch.logged.items()}


class _Batch:
    """What the functions have made of one batch so far. Episodes go by the `id` of their row, which is their own."""

    def __init__(self, rewards: Rewards, chat: ChatFormat, state: TrainerState, groups: list[list[_Episode]]) -> None:
        self._rewards, self._chat, self._state, self._groups = rewards, chat, state, groups
        self._inputs = {id(row): self._inputs_of(row, trajectory) for group in groups for row, trajectory in group}
        self._parts = collections.defaultdict[int, dict[str, float]](dict)
        self._extras = collections.defaultdict[int, dict[str, Any]](dict)
        self._failures: dict[int, Failure] = {}
        self.logged = collections.defaultdict[str, list[float]](list)

    async def apply(self, function: RewardFunction) -> None:
        """Calls a function on the whole batch. If it raises, each group is tried alone, so that only some are lost."""
        groups = [[id(row) for row, _ in group] for group in self._groups if id(group[0][0]) not in self._failures]
        whole = [key for group in groups for key in group]
        if not whole or (failure := await self._try(function, whole)) is None:
            return
        for group in groups:
            again = failure.kind != "timeout" and len(groups) > 1
            if own := (await self._try(function, group) if again else failure):
                self._failures |= dict.fromkeys(group, own)

    def finished(self, row: Row, trajectory: Trajectory) -> Trajectory:
        if id(row) not in self._inputs:
            return trajectory
        parts, failure = self._parts[id(row)], self._failures.get(id(row))
        spoke = [function for function in self._rewards.functions if function.name in parts]
        alone = row.env_class in self._rewards.unscored_envs
        if infinite := [name for name, value in parts.items() if math.isinf(value)]:
            failure = failure or Failure("reward", f"the reward function {infinite[0]} gave {parts[infinite[0]]}")
        if alone and not spoke:
            failure = failure or Failure("reward", "every reward function gave None")
        if failure is not None:
            return replace(trajectory, ended_by="failure", failure=failure, success=False)
        *earlier, last = trajectory.turns
        total = math.fsum([last.reward, *(function.weight * parts[function.name] for function in spoke)])
        return replace(
            trajectory,
            turns=[*earlier, replace(last, reward=total)],
            success=parts[max(spoke, key=lambda each: each.weight).name] >= 1 if alone else trajectory.success,
            reward_parts=trajectory.reward_parts | parts,
            metrics=trajectory.metrics | self._extras[id(row)],
        )

    async def _try(self, function: RewardFunction, keys: list[int]) -> Failure | None:
        lists = {name: [self._inputs[key][name] for key in keys] for name in self._inputs[keys[0]]}
        try:
            values, logged, extras = await function({**lists, "trainer_state": self._state}, self._rewards.timeout)
        except DeadlineError as error:
            return Failure("timeout", f"the reward function {function.name} is over generator.env_timeout: {error}")
        except Exception as error:
            return Failure("reward", f"the reward function {function.name} failed: {describe(error)}")
        for key, value in zip(keys, values, strict=True):
            self._parts[key] |= {} if value is None else {function.name: value}
        for column, cells in extras.items():
            for key, cell in zip(keys, cells, strict=False):
                self._extras[key][column] = cell
        for name, value in logged:
            self.logged[name].append(value)
        return None

    def _inputs_of(self, row: Row, trajectory: Trajectory) -> dict[str, Any]:
        """One episode's entry in each list that a function gets. A prompt that was text gets text back, as in TRL."""
        replies = [
            self._chat.tokenizer.decode([*turn.reply.ids], skip_special_tokens=True) for turn in trajectory.turns
        ]
        return {
            **{name: row.extras.get(name) for name in self._rewards.columns},
            "prompts": text_alone(row.prompt[-1]["content"], "") if row.is_text else row.prompt,
            "completions": replies[-1] if row.is_text else _completion(trajectory, replies),
            "completion_ids": _completion_ids(trajectory, self._chat) if self._rewards.has_ids else None,
        }


def _completion(trajectory: Trajectory, replies: Iterable[str]) -> ConversationType:
    """The messages from the first reply to the last. A reply that tools answered has its calls under `tool_calls`."""
    messages, texts = copy.deepcopy(trajectory.messages[first_reply(trajectory) :]), iter(replies)
    for message, following in zip(messages, [*messages[1:], {}], strict=False):
        if message.get("role") == "assistant":
            written, message["content"] = message["content"], next(texts, message["content"])
            said, calls = split_calls(written) if following.get("role") == "tool" else ("", [])
            if calls:
                functions = [{"name": call.name, "arguments": dict(call.arguments)} for call in calls]
                message |= {"content": said, "tool_calls": [{"type": "function", "function": f} for f in functions]}
    while messages and messages[-1].get("role") != "assistant":
        messages.pop()
    return messages or [{"role": "assistant", "content": text} for text in texts]


def _completion_ids(trajectory: Trajectory, chat: ChatFormat) -> list[int]:
    """The replies' ids, and those of the observations between them unless the history is rendered anew."""
    ids: list[int] = []
    for index, turn in enumerate(trajectory.turns):
        ids += [*(turn.context.new_ids if index and not chat.retokenize_chat_history else ()), *turn.reply.ids]
    return model_ids(ids)
