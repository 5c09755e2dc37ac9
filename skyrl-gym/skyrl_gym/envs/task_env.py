"""What the built-in environments share: checked settings, a checked ground truth, and instructions."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput, ConversationType, ground_truth
from skyrl_gym.error import DataError
from skyrl_gym.settings import Settings
from skyrl_gym.tags import after_thinking, last_tagged


class PartialCredit(Settings):
    partial_credit: bool = True  # whether an answer that is partly right earns part of the reward


class TaskEnv(BaseTextEnv):
    """The base class of the built-in environments, which reads their settings and the row's ground truth.

    `check_row` and the constructor run the same checks, so a row that passes `check_row` can be played.
    """

    settings_class: ClassVar[type[Settings]] = Settings
    instruction: str = ""
    """Says how to answer. It is added to a prompt that holds none of `instruction_marks`."""
    instruction_marks: tuple[str, ...] = ()

    def __init__(self, env_config: Mapping[str, Any] | None = None, extras: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.extras = extras or {}
        self.settings: Any = self.settings_class.read(env_config)
        self.truth = self.read_truth(self.settings, self.extras)
        self.max_turns = self._read_max_turns(self.extras)

    @classmethod
    def check_row(cls, env_config: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        cls.read_truth(cls.settings_class.read(env_config), extras)
        cls._read_max_turns(extras)

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> Any:
        """The row's ground truth in the form that `step` needs, or a `DataError`."""
        return ground_truth(extras)

    @classmethod
    def _read_max_turns(cls, extras: Mapping[str, Any]) -> int:
        turns = extras.get("max_turns")
        if turns is None:
            return cls.default_max_turns
        if not str(turns).removesuffix(".0").isdecimal() or float(turns) < 1:
            raise DataError(f"max_turns must be a whole number from 1 up, not {turns!r}")
        return int(float(turns))

    def init(self, prompt: ConversationType) -> tuple[ConversationType, dict[str, Any]]:
        told = any(mark in str(message.get("content")) for message in prompt for mark in self.instruction_marks)
        users = [index for index, message in enumerate(prompt) if message["role"] == "user"]
        if told or not self.instruction or not users:
            return prompt, {}
        prompt, last = list(prompt), prompt[users[-1]]
        content = last["content"]
        if isinstance(content, str):
            content = f"{content}\n\n{self.instruction}"
        else:
            content = [*content, {"type": "text", "text": self.instruction}]
        prompt[users[-1]] = {**last, "content": content}
        return prompt, {}


def stated_answer(reply: str, tag: str = "answer") -> str:
    """Extracts the answer from a reply: the text in its last `tag`, or else the whole reply.

    A very small model cannot manage more than a reply without tags.
    """
    reply = after_thinking(reply)
    tagged = last_tagged(reply, tag)
    return (reply if tagged is None else tagged).strip()


def share_in_place(answer: Sequence[Any], truth: Sequence[Any]) -> float:
    """Returns the share of positions at which `answer` and `truth` agree.

    The share is of the longer of the two, so padding an answer lowers it.
    """
    return sum(ours == theirs for ours, theirs in zip(answer, truth, strict=False)) / max(len(answer), len(truth))


def unusable_truth(truth: object, wanted: str) -> DataError:
    return DataError(f"the ground truth {reprlib.repr(truth)} is not {wanted}")


def finish(success: bool, reward: float | None = None) -> BaseTextEnvStepOutput:
    """Builds the output of an episode's last step. The reward is 1 for a success and 0 otherwise, unless given."""
    reward = float(success) if reward is None else reward
    return {"observations": [], "reward": reward, "done": True, "metadata": {"success": success}}


def respond(text: str, reward: float = 0.0) -> BaseTextEnvStepOutput:
    """Builds the output of a step that answers the model with `text` and lets the episode go on."""
    observation = {"role": "user", "content": text}
    return {"observations": [observation], "reward": reward, "done": False, "metadata": {"success": False}}
