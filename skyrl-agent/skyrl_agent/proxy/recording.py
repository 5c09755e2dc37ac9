"""Turns one episode's requests into the turns of its trajectory."""

import asyncio
import collections
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from skyrl_agent.episode.episode import Broken, Cut, Episode
from skyrl_agent.episode.policy import Prompt, Reply, TokenPolicy, TokenPrompt
from skyrl_agent.proxy.api import Api, Body, Stored
from skyrl_agent.proxy.grammar import Grammar
from skyrl_agent.proxy.request import ProxyMessage, ProxyRequest
from skyrl_agent.proxy.steering import OnPart, SteeredPrompt
from skyrl_gym.chat import ApiError, Bodies, read_json
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import ConfigError, Error
from skyrl_gym.rollout import Sample

REMEMBERED_REQUESTS = 16  # a request that goes on from an older one is encoded from its text


@dataclass(frozen=True)
class _Exchange:
    history: list[Any]  # the request's messages, and the reply as the program got it
    thinking: str | None  # of the reply
    setting: tuple[Any, ...]  # all else that the prompt was made from
    format_instruction: str
    prompt: Prompt
    reply: Reply


@dataclass(frozen=True)
class _Completion:
    body: Body  # of the chat API
    stop: str | None  # the stop string that ended the first choice, if one did
    samples: list[Sample]


type _Parts = asyncio.Queue[tuple[int, Sample] | None]  # a choice's index and its new tokens; None at the end


class Recording:
    """Answers a program's requests, and records each reply as a turn of the episode.

    A request that repeats an earlier reply continues from that reply's own token ids. Any other history starts a
    branch.

    The episode chooses the temperature, top-p, top-k and seed, since the trainer must know them.
    """

    def __init__(self, episode: Episode, model: str) -> None:
        if not isinstance(episode.policy, TokenPolicy):
            raise ConfigError("the proxy records tokens, and the back end 'openai' gives none; choose another")
        self.episode, self.model, self._policy = episode, model, episode.policy
        self.ending: Cut | Broken | None = None
        self.overflow: Cut | Broken | None = None
        self._exchanges: collections.deque[list[_Exchange]] = collections.deque(maxlen=REMEMBERED_REQUESTS)
        self._stored = Stored()

    async def answer(self, body: bytes, kind: type[Api] = Api) -> Body | AsyncIterator[bytes]:
        """Answers one request with a body, or with the events of its stream. Raises `ApiError`."""
        api = kind(read_json(body), self.model, self._stored)
        if self.ending is not None:
            raise _refusal(self.ending)
        if api.request.stream:
            return self._stream(api)
        completion = await self._complete(api.request, self._prompt(api.request))
        return api.whole(completion.body, completion.stop)

    def count_tokens(self, body: bytes, kind: type[Api]) -> int:
        return len(self._prompt(kind(read_json(body), self.model, self._stored).request))

    def check(self) -> None:
        """Raises whatever cut the episode short or broke it. Call it once the program has ended."""
        if ending := self.ending or self.overflow:
            raise ending
        last = self._exchanges[-1][0].reply if self._exchanges else None
        if last and last.cut_off and last.tokens >= self.episode.params.max_tokens:
            raise Cut("max_tokens", "generator.max_generate_length")

    async def _stream(self, api: Api) -> AsyncIterator[bytes]:
        """The events of a reply. What goes wrong before the first is raised, so that it gets its own status."""
        request, prompt = api.request, self._prompt(api.request)
        parts: _Parts = asyncio.Queue()
        work = asyncio.create_task(self._complete(request, prompt, parts))
        work.add_done_callback(lambda _: parts.put_nowait(None))
        try:
            if (part := await parts.get()) is None:
                work.result()
            bodies, given = self._bodies(request, prompt), [0] * request.n
            yield b"".join(api.opening(len(prompt)))
            while part is not None:
                given[part[0]] += len(part[1].ids)
                if events := b"".join(api.chunk(bodies.chunk(*part, last=False))):
                    yield events
                part = await parts.get()
            try:
                completion = work.result()
            except ApiError as error:
                yield api.error_event(error)
                return
            for index, (one, at) in enumerate(zip(completion.samples, given, strict=True)):
                rest = Sample(one.ids[at:], one.logprobs[at:], one.versions[at:], one.stop_reason)
                yield b"".join(api.chunk(_with_allowed_calls(bodies.chunk(index, rest, last=True), request)))
            yield b"".join(api.closing(completion.body, completion.stop, bodies.end()))
        finally:
            work.cancel()

    async def _complete(self, request: ProxyRequest, prompt: Prompt, parts: _Parts | None = None) -> _Completion:
        grammar = await self._grammar(request, prompt)

        async def ask(index: int) -> Reply | Cut | Broken:
            on_part = None if parts is None else lambda part: parts.put_nowait((index, part))
            steered = _steered(prompt, request, grammar, on_part, is_first=not index)
            try:
                return await self.episode.ask(steered, stop=request.stop, max_tokens=request.length)
            except (Cut, Broken) as ending:
                return ending

        # A lone choice needs no task, which would wait behind every other request that is ready.
        outcomes = [await ask(0)] if request.n == 1 else await asyncio.gather(*map(ask, range(request.n)))
        if ending := next((one for one in outcomes if not isinstance(one, Reply)), None):
            # A program may answer a full context by compacting its history, so that ends nothing yet.
            self.overflow = ending if _is_overflow(ending) else None
            self.ending = self.ending or (None if self.overflow else ending)
            raise _refusal(ending)
        replies = [one for one in outcomes if isinstance(one, Reply)]
        samples, text = [reply.sample for reply in replies if reply.sample], replies[0].text
        self.overflow, self.episode.last_reply = None, text
        body = _with_allowed_calls(self._bodies(request, prompt).whole(samples), request)
        self._remember(request, prompt, replies, [choice["message"] for choice in body["choices"]])
        stop = min((stop for stop in request.stop if stop in text), key=text.index, default=None)
        return _Completion(body, stop, samples)

    def _remember(
        self, request: ProxyRequest, prompt: Prompt, replies: Sequence[Reply], said: ConversationType
    ) -> None:
        given = [*map(ProxyMessage.model_validate, said)]
        history = [message.essence for message in request.messages]
        if isinstance(prompt, TokenPrompt):
            prompt = replace(prompt, transcript=prompt.transcript.at_rest())
        made_from = _setting(request), request.format_instruction, prompt
        self._exchanges.append(
            [
                _Exchange([*history, message.essence], message.reasoning_content, *made_from, reply)
                for message, reply in zip(given, replies, strict=True)
            ]
        )

    def _bodies(self, request: ProxyRequest, prompt: Prompt) -> Bodies:
        assert isinstance(prompt, TokenPrompt)
        return Bodies(request, prompt.policy.chat, self.model, [prompt.ids])

    async def _grammar(self, request: ProxyRequest, prompt: Prompt) -> Grammar | None:
        if not isinstance(prompt, TokenPrompt) or not request.must_call and request.answer_schema is None:
            return None
        try:
            return await asyncio.to_thread(Grammar.of, request, prompt.policy.chat)
        except Error as error:
            raise ApiError(str(error)) from None

    def _prompt(self, request: ProxyRequest) -> Prompt:
        chat, instruction = self._policy.chat, request.format_instruction
        if last := self._continued(request):
            news = request.after(len(last.history)).conversation(chat)
            news = _instructed(news, "" if instruction == last.format_instruction else instruction)
            with contextlib.suppress(Broken):  # the template may still take the history as a whole
                return self.episode.extend(last.prompt, last.reply, news)
        try:
            kwargs = request.template_kwargs
            policy = _with_template_kwargs(self._policy, json.dumps(kwargs)) if kwargs else self._policy
            return policy.prompt(_instructed(request.conversation(chat), instruction), request.offered_tools)
        except Error as refused:
            raise ApiError(
                str(refused), param="chat_template_kwargs" if isinstance(refused, ConfigError) else "messages"
            ) from None

    def _continued(self, request: ProxyRequest) -> _Exchange | None:
        """The latest reply that the request repeats. Of replies that say the same, its thinking tells which."""
        history, setting = [message.essence for message in request.messages], _setting(request)
        exchanges = [
            one for choices in reversed(self._exchanges) for one in choices if len(one.history) <= len(history)
        ]
        exchanges.sort(
            key=lambda one: (
                -len(one.history),
                one.thinking != request.messages[len(one.history) - 1].reasoning_content,
            )
        )
        return next(
            (one for one in exchanges if one.setting == setting and history[: len(one.history)] == one.history), None
        )


def _setting(request: ProxyRequest) -> tuple[Any, ...]:
    return request.offered_tools, request.template_kwargs


@functools.lru_cache(maxsize=16)
def _with_template_kwargs(policy: TokenPolicy, kwargs: str) -> TokenPolicy:
    """Cached, since the template is studied anew for each set of variables."""
    return policy.with_template_kwargs(json.loads(kwargs))


def _instructed(messages: ConversationType, instruction: str) -> ConversationType:
    """Adds to the last message, so that the ids before it stay as they were."""
    if not instruction or not messages:
        return messages
    content, more = messages[-1]["content"], f"\n\n{instruction}"
    content = content + more if isinstance(content, str) else [*content, {"type": "text", "text": more}]
    return [*messages[:-1], {**messages[-1], "content": content}]


def _steered(
    prompt: Prompt, request: ProxyRequest, grammar: Grammar | None, on_part: OnPart | None, *, is_first: bool
) -> Prompt:
    """The prompt for one choice. Only the first adds the request's messages to the trajectory's."""
    if not isinstance(prompt, TokenPrompt):  # it is too long, and will be refused
        return prompt
    prompt, may_call = prompt if is_first else replace(prompt, news=[]), bool(request.offered_tools)
    one_call = may_call and not request.parallel_tool_calls
    if not (grammar or on_part or one_call):
        return prompt
    return SteeredPrompt(**vars(prompt), on_part=on_part, grammar=grammar, may_call=may_call, one_call=one_call)


def _with_allowed_calls(body: Body, request: ProxyRequest) -> Body:
    """Keeps only the first call if one is allowed. A reply that writes its calls as one list cannot be cut after it."""
    for choice in () if request.parallel_tool_calls else body["choices"]:
        del (choice.get("message") or choice["delta"]).get("tool_calls", [])[1:]
    return body


def _is_overflow(ending: Cut | Broken) -> bool:
    if isinstance(ending, Cut):
        return ending.ended_by == "max_sequence_length"
    return ending.failure.kind == "prompt_too_long"


def _refusal(ending: Cut | Broken) -> ApiError:
    """Builds the API error for an episode that was cut or broken, with a status that clients do not retry."""
    if _is_overflow(ending):
        return ApiError(f"This model's maximum context length was exceeded: {ending}", code="context_length_exceeded")
    return ApiError(str(ending), 403, code="episode_limit" if isinstance(ending, Cut) else "episode_failed")
