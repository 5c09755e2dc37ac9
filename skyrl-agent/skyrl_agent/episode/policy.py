"""The policy that an episode samples from: a model that takes tokens, or one behind a chat API."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.rollout import ChatFormat, Sample, Sampler, SamplingParams, Transcript

type Tools = Sequence[dict[str, Any]] | None


@dataclass(frozen=True)
class Reply:
    text: str  # tool calls included, as the model wrote them
    cut_off: bool
    tokens: int
    sample: Sample | None = None  # a chat API gives none
    extra: Any = None  # the policy's own


class Prompt(Protocol):
    """A conversation up to the model's turn. It never changes, so several turns may continue one."""

    @property
    def news(self) -> ConversationType:
        """The messages since the last reply."""
        ...

    @property
    def ids(self) -> Sequence[int] | None: ...

    @property
    def tools(self) -> Tools: ...

    def __len__(self) -> int:
        """The prompt's length in tokens."""
        ...

    def then(self, reply: Reply, observations: ConversationType) -> "Prompt": ...

    async def complete(self, params: SamplingParams) -> Reply: ...


@runtime_checkable
class Policy(Protocol):
    def prompt(self, messages: ConversationType, tools: Tools = None) -> Prompt: ...

    def count_tokens(self, text: str) -> int: ...


@dataclass(frozen=True)
class TokenPolicy:
    sampler: Sampler
    chat: ChatFormat

    def prompt(self, messages: ConversationType, tools: Tools = None) -> Prompt:
        transcript = Transcript(self.chat, messages, tools)
        return _TokenPrompt(self, transcript, transcript.messages)

    def count_tokens(self, text: str) -> int:
        return len(self.chat.encode(text))


@dataclass(frozen=True)
class _TokenPrompt:
    policy: TokenPolicy
    transcript: Transcript
    news: ConversationType

    @property
    def ids(self) -> Sequence[int]:
        return self.transcript.ids

    @property
    def tools(self) -> Tools:
        return self.transcript.tools

    def __len__(self) -> int:
        return len(self.transcript.ids)

    def then(self, reply: Reply, observations: ConversationType) -> Prompt:
        assert reply.sample is not None
        transcript = self.transcript.fork()
        transcript.advance(reply.sample.ids, observations)
        return _TokenPrompt(self.policy, transcript, observations)

    async def complete(self, params: SamplingParams) -> Reply:
        chat = self.policy.chat
        ends = tuple(dict.fromkeys((*params.stop_token_ids, *chat.end_ids)))
        sample = await self.policy.sampler.sample(self.ids, replace(params, stop_token_ids=ends))
        return Reply(chat.reply_text(sample.ids), sample.stop_reason == "length", len(sample.ids), sample)
