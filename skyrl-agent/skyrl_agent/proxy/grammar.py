"""The grammar of a reply that must call a tool or be JSON, in the model's own format for calls."""

import functools
import json
import os
import re
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from skyrl_agent.proxy.request import ProxyRequest
from skyrl_gym.chat import ApiError, ChatRequest
from skyrl_gym.rollout import ChatFormat
from skyrl_gym.tags import after_thinking

_NAME, _KEY, _TEXT = "ProbedTool", "probed_key", "ProbedText"
_ARGUMENTS = re.compile(rf'\{{\s*"{_KEY}":\s*"{_TEXT}"\s*\}}')
_SCHEMA = {"type": "object", "properties": {_KEY: {"type": "string", "description": "Text."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Probes.", "parameters": _SCHEMA}}]
# The keywords that cannot be enforced are left out, and the rest of the schema holds.
_LENIENT = {"x-guidance": {"lenient": True, "coerce_one_of": True}}
_PREFERRED = '"}],:{[0'  # of the characters that could be forced, those that end the JSON soonest come first
_MAX_CANDIDATES = 2000


@dataclass(frozen=True)
class Format:
    """How a model writes a reply, as its chat template shows."""

    call_opening: str  # up to the arguments, with a stand-in for the tool's name
    call_closing: str | None  # None: the arguments are not JSON, so only the opening is held to
    call_end: int  # the token that ends a turn with a call
    text_end: int
    thinks_before_calls: bool
    end_of_thinking: list[int]  # what closes the thinking that the prompt opens, if it does

    def opens_call(self, text: str) -> bool:
        return text.lstrip().startswith(self.call_opening.partition(_NAME)[0])

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def of(chat: ChatFormat) -> "Format":
        def ids_of(message: dict[str, Any]) -> list[int]:
            messages = [{"role": "user", "content": "Question"}, {"role": "assistant", **message}]
            return chat.reply_ids(ChatRequest.parse({"messages": messages}).conversation(chat), _TOOLS)

        def call(arguments: dict[str, str]) -> list[int]:
            function = {"name": _NAME, "arguments": arguments}
            return ids_of({"content": "", "tool_calls": [{"type": "function", "function": function}]})

        plain, called = ids_of({"content": _TEXT}), call({_KEY: _TEXT})
        text = chat.reply_text(called)
        thinks = text.endswith(said := after_thinking(text))  # gpt-oss names the tool before the channel
        start = len(text) - len(said.lstrip()) if thinks else len(text) - len(text.lstrip())
        closing = chat.encode(chat.reply_text(plain).partition(_TEXT)[0])
        if arguments := _ARGUMENTS.search(text):
            return Format(
                text[start : arguments.start()], text[arguments.end() :], called[-1], plain[-1], thinks, closing
            )
        shared = chat.decode(os.path.commonprefix([called, call({})]))
        named = text.rindex(_NAME) + len(_NAME)
        return Format(text[start : max(len(shared), named)], None, called[-1], plain[-1], thinks, closing)


class Grammar:
    """Follows the tokens of one reply, from the end of its thinking."""

    def __init__(self, chat: ChatFormat, tokens: LLTokenizer, matcher: LLMatcher) -> None:
        self._chat, self._tokens, self.matcher = chat, tokens, matcher

    @classmethod
    def of(cls, request: ProxyRequest, chat: ChatFormat) -> "Grammar":
        """It takes a second the first time for a model. A schema that cannot be followed raises `ApiError`."""
        tokens, form, ways = _vocabulary(chat.tokenizer), Format.of(chat), []
        for tool in request.callable_tools:
            way = _literal(form.call_opening.replace(_NAME, tool["function"]["name"]), chat, tokens)
            if form.call_closing is not None:
                arguments = _json({**(tool["function"].get("parameters") or {}), "type": "object"})
                way += f" {arguments} {_literal(form.call_closing, chat, tokens)}"
            ways.append(way)
        if not request.must_call and request.answer_schema is not None:
            ways.append(_json(request.answer_schema))
        lark = f"start: /[ \\n]{{1,4}}/? ({' | '.join(ways)})"
        matcher = LLMatcher(tokens, LLMatcher.grammar_from_lark(lark), log_level=0)
        if matcher.is_error():
            problem = matcher.get_error().splitlines()[0][:300]
            raise ApiError(f"a reply cannot be held to the schema in tools or response_format: {problem}")
        return cls(chat, tokens, matcher)

    def copy(self) -> "Grammar":
        return Grammar(self._chat, self._tokens, self.matcher.deep_copy())

    def takes(self, token: int) -> bool:
        """Moves past the token if it may come next."""
        return token < self._tokens.vocab_size and self.matcher.try_consume_tokens([token]) == 1

    def force(self) -> list[int]:
        """Moves past one allowed token, and all those that then leave no choice. Returns them."""
        forced = self.matcher.compute_ff_tokens() or [self._chosen()]
        self.matcher.consume_tokens(forced)
        self.matcher.consume_tokens(more := self.matcher.compute_ff_tokens())
        if self.matcher.is_error():
            raise ValueError(f"the reply's grammar failed: {self.matcher.get_error().splitlines()[0][:300]}")
        return forced + more

    def _chosen(self) -> int:
        for character in _PREFERRED:
            if self.matcher.validate_tokens(ids := self._tokens.tokenize_str(character)[:1]):
                return ids[0]
        allowed = [found.start() for found in re.finditer(rb"[^\0]", self.matcher.compute_logit_bias())]
        # The longest is likeliest to be how the tokenizer itself would spell the text.
        return max(allowed[:_MAX_CANDIDATES], key=lambda token: len(self._tokens.decode_bytes([token]).strip()))


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any) -> LLTokenizer:
    from llguidance.hf import from_tokenizer  # it imports transformers

    return from_tokenizer(tokenizer)


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | _LENIENT)}"


def _literal(text: str, chat: ChatFormat, tokens: LLTokenizer) -> str:
    """Text in the grammar's language, in which a special token must be named by its id."""
    pieces = []
    for token in filter(tokens.is_special_token, chat.encode(text)):
        before, _, text = text.partition(chat.decode([token]))
        pieces += [json.dumps(before, ensure_ascii=False), f"<[{token}]>"]
    return " ".join(piece for piece in (*pieces, json.dumps(text, ensure_ascii=False)) if piece != '""')
