"""Decodes a reply's tokens to text, and turns that text into an assistant's message."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from skyrl_gym.rollout import ChatFormat
from skyrl_gym.tags import after_thinking
from skyrl_gym.tools import ToolCall, parse_tool_calls

_TAG = "<tool_call>"
_OPENINGS = ("{", "[TOOL_CALLS]", "<|python_tag|>")  # of a reply that is nothing but calls

type Tools = Sequence[dict[str, Any]]


def assistant_message(text: str, tools: Tools = ()) -> dict[str, Any]:
    """Turns a reply's text into an assistant's message, with any tool calls.

    The content is what comes before the first call. If a call cannot be read, the whole reply stays text.
    """
    calls = parse_tool_calls(text) if tools else []
    if not calls or any(call.error or not call.name for call in calls):
        return {"role": "assistant", "content": text}
    content = text[: _start_of_calls(text)].rstrip()
    return {"role": "assistant", "content": content or None, "tool_calls": [_as_call(call, tools) for call in calls]}


class ReplyText:
    """Decodes a reply as its tokens arrive, for streaming.

    The text leaves out the token that ends the turn, and is cut before a stop string.
    """

    def __init__(self, chat: ChatFormat, stop: Sequence[str] = (), tools: Tools = ()) -> None:
        self._chat, self._stop, self._tools = chat, stop, tools
        self._ids: list[int] = []
        self._text, self._given = "", 0
        self._context = self._decoded = 0  # a token's text can depend on those before it

    def add(self, ids: Sequence[int]) -> str:
        """Takes more tokens, and returns the new text that is safe to send.

        It holds back half of a character, and anything that may turn out to be a stop string or a tool call.
        """
        self._ids += ids
        window = self._chat.reply_text(self._ids[self._context :])
        if not window.endswith("\ufffd") and self._ids and self._ids[-1] not in self._chat.end_ids:
            self._text += window[len(self._chat.decode(self._ids[self._context : self._decoded])) :]
            self._context, self._decoded = self._decoded, len(self._ids)
        certain = self._text[: min((_start(self._text, stop) for stop in self._stop), default=None)]
        return self._give(certain[: _start_of_calls(certain)].rstrip() if self._tools else certain)

    def finish(self, ids: Sequence[int] = ()) -> tuple[str, dict[str, Any]]:
        """Takes the last tokens. Returns the content that `add` has not given, and the whole message."""
        text = self._chat.reply_text([*self._ids, *ids])
        end = min((text.index(stop) for stop in self._stop if stop in text), default=None)
        message = assistant_message(text[:end], self._tools)
        return self._give(message["content"] or ""), message

    def _give(self, text: str) -> str:
        new, self._given = text[self._given :], max(self._given, len(text))
        return new


def _start(text: str, mark: str) -> int:
    """Returns the index where `mark` first occurs, or where it may start once the text goes on."""
    if (found := text.find(mark)) >= 0:
        return found
    return next(at for at in range(max(len(text) - len(mark), 0), len(text) + 1) if mark.startswith(text[at:]))


def _start_of_calls(text: str) -> int:
    said = after_thinking(text).lstrip()
    whole = any(said.startswith(opening) or opening.startswith(said) for opening in _OPENINGS)
    return len(text) - len(said) + (0 if whole else _start(said, _TAG))


def _as_call(call: ToolCall, tools: Tools) -> dict[str, Any]:
    schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == call.name), None)
    arguments = {name: _typed(value, schema, name) for name, value in call.arguments.items()}
    function = {"name": call.name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _typed(value: Any, schema: Any, name: str) -> Any:
    """Converts an argument to the type that the tool's schema gives it. Calls in XML have only text for values."""
    try:
        wants_text = schema["properties"][name]["type"] not in ("integer", "number", "boolean", "array", "object")
        return value if wants_text or not isinstance(value, str) else json.loads(value)
    except (LookupError, TypeError, ValueError, RecursionError):
        return value
