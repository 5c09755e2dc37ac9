"""Brings a chat message to one form, however a log, a client or an environment spells it.

In that form `content` is text, thinking is `reasoning_content`, and a call's arguments are a dict.
"""

import json
import reprlib
import uuid
from collections.abc import Mapping
from typing import Any

from skyrl_gym.envs.base_text_env import MessageType
from skyrl_gym.error import Error
from skyrl_gym.thinking import MARKS, is_harmony, left_open, split_thinking
from skyrl_gym.tools.call_formats import read_json
from skyrl_gym.tools.calls import split_calls

MARK = f"Z{uuid.uuid4().hex}"  # stands for a text, to find where a template puts it
THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")

_TEXT_PARTS = ("text", "input_text", "output_text")
_THINKING_PARTS = ("thinking", "reasoning")


def as_call(name: str, arguments: Any, id: str | None = None) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}} | ({"id": id} if id else {})


def normalized(message: MessageType) -> MessageType:
    """The message in the one form. Content with a part that is not text, such as a picture, stays a list."""
    if len(message) == 2 and isinstance(message.get("content"), str) and message.get("role") != "function":
        return message
    result = {key: value for key, value in message.items() if value is not None}
    content = result.setdefault("content", "")
    thoughts = [result.pop(key) for key in THINKING_KEYS if key in result and result.get("role") == "assistant"]
    if isinstance(content, list) and all(_kind(part) in (*_TEXT_PARTS, *_THINKING_PARTS) for part in content):
        result["content"] = "".join(_text(part) for part in content if _kind(part) in _TEXT_PARTS)
        thoughts.append([part for part in content if _kind(part) in _THINKING_PARTS])
    if thinking := next(filter(None, (_text(thought).strip() for thought in thoughts)), None):
        result["reasoning_content"] = thinking
    # `function_call` and the role `function` are OpenAI's older names.
    calls = result.pop("tool_calls", None) or result.pop("function_call", None)
    if isinstance(calls, str) and (listed := read_json(calls)) is not None:  # a table's cell
        calls = listed
    if calls:
        result["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
    return result | {"role": "tool"} if result.get("role") == "function" else result


def with_thinking_apart(message: MessageType) -> MessageType:
    """Moves the thinking that a normalized reply has in its content to `reasoning_content`."""
    if not isinstance(content := message["content"], str):
        return message
    if not is_harmony(content) and not any(marks.closing in content for marks in MARKS):
        return message
    thinking, rest = split_thinking(content, left_open(content))
    apart = {**message, "content": rest} | ({"reasoning_content": thinking} if thinking else {})
    return with_calls_apart(apart) if is_harmony(content) else apart  # no template takes those calls as text


def with_calls_apart(message: MessageType) -> MessageType:
    """Moves the calls that a normalized reply has in its content to `tool_calls`."""
    if "tool_calls" in message or not isinstance(message["content"], str):
        return message
    content, calls = split_calls(message["content"])
    if not calls:
        return message
    return {**message, "content": content, "tool_calls": [as_call(call.name, call.arguments) for call in calls]}


def with_calls_written(message: MessageType) -> MessageType:
    """Writes a message's calls into its content in Hermes' form, which is asked for if the template has none."""
    if "tool_calls" not in message:
        return message
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
    lines = [message["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]
    return without(message, "tool_calls") | {"content": "\n".join(filter(None, lines))}


def without(message: MessageType, key: str) -> MessageType:
    return {name: value for name, value in message.items() if name != key}


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def _text(given: Any) -> str:
    """The text of a part, or of a list of parts. Mistral's thinking part holds such a list."""
    if isinstance(given, list):
        return "".join(map(_text, given))
    if isinstance(given, Mapping):
        return _text(next(filter(None, map(given.get, ("text", *_THINKING_PARTS))), ""))
    if not isinstance(given, str):
        raise Error(f"a message's content and thinking must be text, not {reprlib.repr(given)}")
    return given


def _call(written: Any) -> dict[str, Any]:
    """Arguments that are not a JSON object stay as the model wrote them."""
    function = (written.get("function") or written) if isinstance(written, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise Error(f"a tool call needs a 'name', and this has none: {reprlib.repr(written)}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and isinstance(parsed := read_json(arguments), dict):
        arguments = parsed
    return as_call(function["name"], arguments, written.get("id"))
