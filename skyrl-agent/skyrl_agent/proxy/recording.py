"""Turns one episode's chat requests into the turns of its trajectory."""

import collections
import contextlib
from dataclasses import dataclass
from typing import Any

from skyrl_agent.episode.episode import Broken, Cut, Episode
from skyrl_agent.episode.policy import Prompt, Reply, TokenPolicy
from skyrl_gym.chat import ApiError, Bodies, ChatRequest, event
from skyrl_gym.error import ConfigError, Error

REMEMBERED_TURNS = 16  # a request that goes on from an older one is encoded from its text


@dataclass(frozen=True)
class _Exchange:
    history: list[Any]  # the request's messages, and the reply as the program got it
    tools: list[dict[str, Any]]
    template_kwargs: dict[str, Any]
    prompt: Prompt
    reply: Reply


class Recording:
    """Answers a program's chat requests, and records each as a turn of the episode.

    A request that repeats an earlier reply continues from that reply's own token ids. Any other history starts a
    branch.

    The episode chooses the temperature, top-p, top-k and seed, since the trainer must know them.
    """

    def __init__(self, episode: Episode, model: str) -> None:
        if not isinstance(episode.policy, TokenPolicy):
            raise ConfigError("the proxy records tokens, and the back end 'openai' gives none; choose another")
        self.episode, self.model, self._policy, self._chat = episode, model, episode.policy, episode.policy.chat
        self.ending: Cut | Broken | None = None
        self.overflow: Cut | Broken | None = None
        self._exchanges: collections.deque[_Exchange] = collections.deque(maxlen=REMEMBERED_TURNS)

    async def answer(self, body: bytes) -> dict[str, Any] | bytes:
        """Answers one request with a chat completion, or with all the events of its stream. Raises `ApiError`."""
        request = ChatRequest.parse(body, lenient=True)
        if request.n != 1:
            raise ApiError("n must be 1: each reply is a turn of the episode", param="n")
        if self.ending is not None:
            raise _refusal(self.ending)
        history = _essence(request)
        prompt = self._prompt(request, history)
        try:
            reply = await self.episode.ask(prompt, stop=request.stop, max_tokens=request.length)
        except (Cut, Broken) as ending:
            # A program may answer a full context by compacting its history, so that ends nothing yet.
            self.overflow = ending if _is_overflow(ending) else None
            self.ending = self.ending or (None if self.overflow else ending)
            raise _refusal(ending) from None
        assert reply.sample is not None and prompt.ids is not None
        self.overflow = None
        bodies = Bodies(request, self._chat, self.model, [prompt.ids])
        whole = bodies.whole([reply.sample])
        said = _essence(ChatRequest.parse({"messages": [whole["choices"][0]["message"]]}))
        self._exchanges.append(
            _Exchange(history + said, request.offered_tools, request.chat_template_kwargs, prompt, reply)
        )
        return event(bodies.chunk(0, reply.sample, last=True)) + bodies.end() if request.stream else whole

    def check(self) -> None:
        """Raises whatever cut the episode short or broke it. Call it once the program has ended."""
        if ending := self.ending or self.overflow:
            raise ending
        last = self._exchanges[-1].reply if self._exchanges else None
        if last and last.cut_off and last.tokens >= self.episode.params.max_tokens:
            raise Cut("max_tokens", "generator.max_generate_length")

    def _prompt(self, request: ChatRequest, history: list[Any]) -> Prompt:
        messages, kwargs = request.conversation(self._chat), request.chat_template_kwargs
        repeated = [
            one
            for one in reversed(self._exchanges)
            if (one.tools, one.template_kwargs) == (request.offered_tools, kwargs)
            and history[: len(one.history)] == one.history
        ]
        if last := max(repeated, key=lambda one: len(one.history), default=None):
            with contextlib.suppress(Broken):  # the template may still take the history as a whole
                return self.episode.extend(last.prompt, last.reply, messages[len(last.history) :])
        try:
            policy = self._policy.with_template_kwargs(kwargs) if kwargs else self._policy
            return policy.prompt(messages, request.offered_tools)
        except Error as refused:
            raise ApiError(
                str(refused), param="chat_template_kwargs" if isinstance(refused, ConfigError) else "messages"
            ) from None


def _essence(request: ChatRequest) -> list[Any]:
    """Reduces a request's messages to a form in which histories can be compared.

    It leaves out what a program may change when it sends a message back: the ids of tool calls, and white space at the
    ends.
    """
    messages = [message.for_template() for message in request.messages]
    return [
        (one["role"], one["content"].strip(), [call["function"] for call in one.get("tool_calls", ())])
        for one in messages
    ]


def _is_overflow(ending: Cut | Broken) -> bool:
    if isinstance(ending, Cut):
        return ending.ended_by == "max_sequence_length"
    return ending.failure.kind == "prompt_too_long"


def _refusal(ending: Cut | Broken) -> ApiError:
    """Builds the API error for an episode that was cut or broken, with a status that clients do not retry."""
    if _is_overflow(ending):
        return ApiError(f"This model's maximum context length was exceeded: {ending}", code="context_length_exceeded")
    return ApiError(str(ending), 403, code="episode_limit" if isinstance(ending, Cut) else "episode_failed")
