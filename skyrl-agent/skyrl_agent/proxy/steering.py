"""Samples a reply that is streamed, or held to what its request demands, on any sampler.

A sampler takes no mask, so the model draws freely. Where it strays, the reply is cut before that token, an allowed one
is forced, and it draws again. Forced tokens are context, and carry no loss. The token that strayed is trained with
those before it: it decided what came next, and leaving it out would bias the gradient.
"""

import bisect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from skyrl_agent.episode.policy import Reply, SteeredReply, TokenPrompt
from skyrl_agent.proxy.grammar import Format, Grammar
from skyrl_gym.rollout import Sample, SamplingParams, derive_seed
from skyrl_gym.tags import after_thinking
from skyrl_gym.tools import split_calls

FIRST_PART, LARGEST_PART = 16, 256  # tokens drawn between two looks at the grammar

_NEXT_CALL = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<｜tool▁call▁begin｜>|<｜DSML｜ ?invoke|<\|tool_call>")
_MARK_TOKENS = 32  # enough to hold one of those

type OnPart = Callable[[Sample], None]


@dataclass(frozen=True)
class SteeredPrompt(TokenPrompt):
    on_part: OnPart | None  # gets the start of the reply as it comes; the rest is only in the result
    grammar: Grammar | None
    may_call: bool
    one_call: bool

    async def complete(self, params: SamplingParams) -> Reply:
        return await _Steering(self, self.with_ends(params)).run()


class _Steering:
    def __init__(self, prompt: SteeredPrompt, params: SamplingParams) -> None:
        self._prompt, self._params, self._chat = prompt, params, prompt.policy.chat
        self._grammar = prompt.grammar and prompt.grammar.copy()  # None once the rest is free
        self._reply = Sample([], [], [], "length")
        self._drawn: list[tuple[Sequence[int], Sample]] = []
        self._start: int | None = None  # where the thinking ends, in tokens
        self._given: list[int] = []  # to `on_part`
        self._holding = False

    async def run(self) -> Reply:
        size = FIRST_PART
        while self._reply.stop_reason == "length" and (left := self._params.max_tokens - len(self._reply.ids)) > 0:
            before, is_free = self._reply.ids, self._grammar is None
            seed = self._params.seed
            seed = derive_seed(seed, len(self._drawn)) if seed is not None and self._drawn else seed
            sample = await self._draw(replace(self._params, max_tokens=left if is_free else min(size, left), seed=seed))
            kept, forced = self._review(sample)
            self._drawn.append((before, _recorded(sample, kept + 1)))
            self._extend(sample, kept, forced[: left - kept])
            if is_free or not forced and len(sample.ids) < min(size, left):  # the sampler has no room for more
                break
            if self._reply.stop_reason == "length":
                self._give(_part(self._reply, len(self._given), len(self._reply.ids)))
            size = FIRST_PART if forced else min(2 * size, LARGEST_PART)
        context, last = self._drawn[-1]
        self._drawn[-1] = context, replace(last, stop_reason=self._reply.stop_reason)
        return SteeredReply(**vars(self._prompt.as_reply(self._reply)), drawn=self._drawn)

    async def _draw(self, params: SamplingParams) -> Sample:
        sampler, ids = self._prompt.policy.sampler, [*self._prompt.ids, *self._reply.ids]
        if self._prompt.on_part and self._grammar is None and hasattr(sampler, "sample_in_parts"):
            return await sampler.sample_in_parts(ids, params, self._give)
        return await sampler.sample(ids, params)

    def _give(self, part: Sample) -> None:
        if self._prompt.on_part is None or self._holding:
            return
        if self._prompt.one_call and _NEXT_CALL.search(self._chat.decode(self._given[-_MARK_TOKENS:] + part.ids)):
            self._holding = True  # what follows may yet be cut
            return
        self._given += part.ids
        self._prompt.on_part(part)

    def _extend(self, sample: Sample, kept: int, forced: list[int]) -> None:
        old, version = self._reply, sample.versions[-1:] or [0]
        ids = old.ids + sample.ids[:kept] + forced
        stopped = forced[-1] in self._params.stop_token_ids if forced else sample.stop_reason == "stop"
        logprobs = old.logprobs + sample.logprobs[:kept] + [0.0] * len(forced)
        versions = old.versions + sample.versions[:kept] + version * len(forced)
        self._reply = Sample(ids, logprobs, versions, "stop" if stopped else "length")
        if old.ids and not stopped:  # the sampler sees no stop string that began in an earlier part
            self._reply = self._chat.cut_at_stop(self._reply, self._params.stop)

    def _review(self, sample: Sample) -> tuple[int, list[int]]:
        """How many of the new tokens stand, and what is forced after them."""
        done, ids = len(self._reply.ids), self._reply.ids + sample.ids
        strayed = self._held_to(self._grammar, ids, done) if self._grammar else None
        if not strayed and self._prompt.one_call and self._grammar is None:
            strayed = self._second_call(ids, done)
        return (strayed[0] - done, strayed[1]) if strayed else (len(sample.ids), [])

    def _held_to(self, grammar: Grammar, ids: list[int], done: int) -> tuple[int, list[int]] | None:
        form, ends = Format.of(self._chat), self._params.stop_token_ids
        if self._start is None:
            text = self._prompt.transcript.action(ids)
            thinks = form.thinks_before_calls or not self._prompt.may_call
            said = after_thinking(text) if thinks else text
            if thinks and not after_thinking(text + "."):  # it is still thinking
                closing = form.end_of_thinking
                return (len(ids) - 1, closing) if closing and ids[-1] in ends else None
            self._start = done = max(done, self._tokens_of(ids, len(self._chat.reply_text(ids)) - len(said)))
        for at in range(done, len(ids)):
            if not grammar.matcher.is_stopped() and ids[at] not in ends and grammar.takes(ids[at]):
                continue
            if not grammar.matcher.is_accepting():
                return at, grammar.force()
            called = self._prompt.may_call and form.opens_call(self._chat.decode(ids[self._start : at]))
            calls_again = _NEXT_CALL.match(self._chat.decode(ids[at : at + _MARK_TOKENS]).lstrip())
            if called and (form.call_closing is None or calls_again):
                self._grammar = None
            elif ids[at] not in ends:
                return at, [form.call_end if called else form.text_end]
            return None
        return None

    def _second_call(self, ids: list[int], done: int) -> tuple[int, list[int]] | None:
        text = self._chat.reply_text(ids)
        for mark in _NEXT_CALL.finditer(text, len(text) - len(after_thinking(text))):
            if split_calls(first := text[: mark.start()].rstrip())[1]:
                return max(done, self._tokens_of(ids, len(first))), [Format.of(self._chat).call_end]
        return None

    def _tokens_of(self, ids: list[int], characters: int) -> int:
        """How many tokens it takes to hold the reply's first characters."""
        return bisect.bisect_left(range(len(ids)), characters, key=lambda count: len(self._chat.decode(ids[:count])))


def _part(sample: Sample, start: int, end: int) -> Sample:
    return Sample(sample.ids[start:end], sample.logprobs[start:end], sample.versions[start:end], sample.stop_reason)


def _recorded(sample: Sample, length: int) -> Sample:
    """The tokens to train on, as a turn that was not cut off. A sample with traces for replay stays whole."""
    return replace(_part(sample, 0, length) if type(sample) is Sample else sample, stop_reason="stop")
