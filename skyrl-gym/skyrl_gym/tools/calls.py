"""Finding the tool calls in a reply, in time linear in its length."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from skyrl_gym.tags import after_thinking
from skyrl_gym.thinking import start_of
from skyrl_gym.tools.call_formats import READERS, ToolCall, read_json, tagged_call, whole_reply_call

MAX_CALLS = 16  # in one reply

_WHOLE_REPLY_OPENINGS = ("{", "<|python_tag|>", "<function=")


def parse_tool_calls(reply: str, tools: Sequence[Mapping[str, Any]] = ()) -> list[ToolCall]:
    """The calls after any thinking, in order. `tools` are the schemas of those that may be called tag-style.

    The native formats are those of Hermes, Qwen, Llama 3, gpt-oss, GLM, DeepSeek, Gemma and Mistral.
    """
    return _calls(reply, tools, tag_style=True)


def split_calls(reply: str, tools: Sequence[Mapping[str, Any]] = ()) -> tuple[str, list[ToolCall]]:
    """Splits a reply into the text before its native calls, and those. If one cannot be read, all stays text."""
    calls = _calls(reply, tools, tag_style=False)
    if not calls or any(call.error or not call.name for call in calls):
        return reply, []
    said = after_thinking(reply)
    start = 0 if whole_reply_call(said.strip()) else min(start_of(said, mark) for mark in ("<tool_call>", *READERS))
    return reply[: len(reply) - len(said) + start].rstrip(), calls


def start_of_calls(reply: str) -> int:
    """The index where an unfinished reply's native calls start, or may start once it goes on."""
    said = after_thinking(reply).lstrip()
    whole = any(said.startswith(opening) or opening.startswith(said) for opening in _WHOLE_REPLY_OPENINGS)
    return len(reply) - len(said) + (0 if whole else min(start_of(said, mark) for mark in ("<tool_call>", *READERS)))


def _calls(reply: str, tools: Sequence[Mapping[str, Any]], *, tag_style: bool) -> list[ToolCall]:
    text = after_thinking(reply).strip()
    if whole := whole_reply_call(text):
        return [whole]
    parameters = {one["function"]["name"]: one["function"].get("parameters", {}) for one in tools}
    names = ["tool_call", *(parameters if tag_style else ())]
    # The first mark decides the format, since a call's arguments may hold the marks of any other.
    marks = [*READERS, *(f"<{name}>" for name in names if f"</{name}>" in text)]
    first = min((mark for mark in marks if mark in text), key=text.index, default="")
    found: Iterator[ToolCall]
    if first in READERS:
        found = READERS[first](text[text.index(first) :])
    else:
        found = (_from_tag(name, body, parameters) for name, body in _tags(text, names))
    calls = list(itertools.islice(found, MAX_CALLS + 1))
    if len(calls) > MAX_CALLS:
        calls[-1] = ToolCall(calls[-1].name, {}, calls[-1].native, f"only {MAX_CALLS} calls in one reply are run")
    return calls


def _tags(text: str, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Complete tags and their text. Other tags inside one are its text."""
    last_end = {name: text.rfind(f"</{name}>") for name in names}
    inside, start = None, 0
    for tag in re.finditer(f"<(/?)({'|'.join(map(re.escape, names))})>", text):
        closes, name = tag.groups()
        if closes and name == inside:
            yield name, text[start : tag.start()]
            inside = None
        elif not closes and inside in (None, name) and tag.start() < last_end[name]:
            inside, start = name, tag.end()


def _from_tag(name: str, body: str, parameters: Mapping[str, Any]) -> ToolCall:
    if name == "tool_call":
        return tagged_call(body, parameters)
    known = parameters[name].get("properties", {})
    if isinstance(arguments := read_json(body), dict) and arguments.keys() <= known.keys():
        return ToolCall(name, arguments, native=False)
    wanted = parameters[name].get("required") or list(known)[:1]
    if not body.strip():
        return ToolCall(name, native=False)
    if len(wanted) != 1:
        return ToolCall(name, native=False, error=f"<{name}> takes a JSON object with the keys {list(known)}")
    # Indented code keeps its shape.
    return ToolCall(name, {wanted[0]: body.strip("\r\n") if "\n" in body.strip() else body.strip()}, native=False)
