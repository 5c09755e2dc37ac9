"""The policy that an episode samples from: a model that takes tokens, or one behind a chat API."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import ConfigError
from skyrl_gym.rollout import ChatFormat, Sample, Sampler, SamplingParams, Transcript

type Tools = Sequence[dict[str, Any]] | None


@dataclass(frozen=True)
class Reply:
    text: str  # tool calls included, as the model wrote them
    cut_off: bool
    tokens: int
    sample: Sample | None = None  # a chat API gives none
    extra: Any = None  # the policy's own


@dataclass(frozen=True)
class SteeredReply(Reply):
    """A reply with forced tokens. Its `sample` has them too, and `drawn` has only what the model drew."""

    drawn: Sequence[tuple[Sequence[int], Sample]] = ()  # each sample, after the reply's ids that came before it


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


@dataclass(frozen=True)
class Overlong:
    """A prompt that is far too long to sample from. It is tokenized only if someone asks for more than its length."""

    news: ConversationType
    tools: Tools
    at_least: int  # tokens
    build: Callable[[], Prompt]

    @property
    def ids(self) -> Sequence[int] | None:
        return self.build().ids

    def __len__(self) -> int:
        return self.at_least

    def then(self, reply: Reply, observations: ConversationType) -> Prompt:
        return self.build().then(reply, observations)

    async def complete(self, params: SamplingParams) -> Reply:
        return await self.build().complete(params)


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
        return TokenPrompt(self, transcript, transcript.messages)

    def count_tokens(self, text: str) -> int:
        return len(self.chat.encode(text))

    def with_template_kwargs(self, kwargs: Mapping[str, Any], date: datetime.date | None = None) -> "TokenPolicy":
        return replace(self, chat=self.chat.with_template_kwargs(kwargs, date))


def with_template_kwargs(policy: Policy, kwargs: Mapping[str, Any], date: datetime.date | None = None) -> Policy:
    """The policy with these variables for its chat template. Only a template that is rendered here gets the `date`."""
    if isinstance(policy, TokenPolicy):
        return policy.with_template_kwargs(kwargs, date)
    if not kwargs:
        return policy
    if not hasattr(policy, "with_template_kwargs"):
        raise ConfigError(f"generator.chat_template_kwargs cannot reach the template of {type(policy).__name__}")
    return policy.with_template_kwargs(kwargs)


@dataclass(frozen=True)
class TokenPrompt:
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
        return TokenPrompt(self.policy, transcript, observations)

    async def complete(self, params: SamplingParams) -> Reply:
        return self.as_reply(await self.policy.sampler.sample(self.ids, self.with_ends(params)))

    def with_ends(self, params: SamplingParams) -> SamplingParams:
        return replace(params, stop_token_ids=tuple(dict.fromkeys((*params.stop_token_ids, *self.policy.chat.end_ids))))

    def as_reply(self, sample: Sample) -> Reply:
        return Reply(self.transcript.action(sample.ids), sample.stop_reason == "length", len(sample.ids), sample)
