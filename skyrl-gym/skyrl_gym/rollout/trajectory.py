"""The record of an episode, in tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import fsum
from typing import Any, Literal

from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.rollout.sampler import Sample

type Ending = Literal[
    "done",
    "max_turns",
    "max_input_length",
    "max_sequence_length",
    "max_tokens",
    "max_seconds",
    "sandbox_limit",
    "failure",
]


@dataclass(frozen=True)
class Context:
    """The token ids that the sampler saw before a reply, stored without repeating earlier turns.

    They are the first `kept` ids of turn `parent` (its context, then its reply), followed by `new_ids`.
    """

    new_ids: Sequence[int]
    parent: int | None = None
    kept: int = 0

    def __len__(self) -> int:
        return self.kept + len(self.new_ids)


@dataclass
class Turn:
    context: Context
    reply: Sample
    reward: float = 0.0
    token_data: dict[str, Sequence[Any]] = field(default_factory=dict)  # by name, one entry for each id of the reply


@dataclass(frozen=True)
class Failure:
    """Why an episode could not be scored."""

    kind: Literal["timeout", "environment", "sampler", "template", "reward", "prompt_too_long"]
    message: str


@dataclass
class Trajectory:
    turns: list[Turn] = field(default_factory=list)
    messages: ConversationType = field(default_factory=list)  # for people to read; training uses the turns
    ended_by: Ending = "done"
    failure: Failure | None = None
    success: bool = False
    metrics: dict[str, Any] = field(default_factory=dict)
    tools: Sequence[dict[str, Any]] | None = None  # the schemas that the chat template was given beside the messages
    masked: bool = False  # a limit cut it short: its reward counts in its group, and its tokens carry no loss
    reward_parts: dict[str, float] = field(default_factory=dict)  # by name, before any weights

    @property
    def reward(self) -> float | None:
        """The sum of the turns' rewards. A failed episode has none, which is not the same as zero."""
        return None if self.failure else fsum(turn.reward for turn in self.turns)

    def context_ids(self, turn: int) -> list[int]:
        """Exactly the ids that the sampler saw before the reply of a turn."""
        context = self.turns[turn].context
        pieces, wanted = [context.new_ids], context.kept
        while wanted and context.parent is not None:
            parent = self.turns[context.parent]
            context = parent.context
            if wanted > context.kept:
                pieces.append([*context.new_ids, *parent.reply.ids][: wanted - context.kept])
                wanted = context.kept
        return [token for piece in reversed(pieces) for token in piece]
