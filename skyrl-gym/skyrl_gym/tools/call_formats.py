"""Reads tool calls in the formats that the model families write, each in time linear in the text's length."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from skyrl_gym.thinking import HARMONY_CALL

_FORM = 'a tool call is JSON of the form {"name": ..., "arguments": {...}}'
_NAME = re.compile(r"[\w.-]++")
_MAX_LITERAL_CHARACTERS = 10_000

type Parameters = Mapping[str, Any]  # each tool's JSON schema, by the tool's name


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    native: bool = True  # in a chat template's format, and not `<name>...</name>`
    error: str | None = None  # why the call cannot be read


def read_json(text: str) -> Any:
    """The value of JSON text, or None if it is not that."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, ensure_ascii=False).encode()  # an escaped half of a surrogate pair is no text
        return value
    except (ValueError, RecursionError):
        return None


def typed(arguments: Mapping[str, Any], schema: Any) -> dict[str, Any]:
    """Gives arguments the types that the tool's schema asks for. Some formats have only text for values."""
    return {name: _typed(value, schema, name) for name, value in arguments.items()}


def _typed(value: Any, schema: Any, name: str) -> Any:
    try:
        described = schema["properties"][name]
        types = [one["type"] for one in described.get("anyOf", [described])]
        allowed = {kind for one in types for kind in (one if isinstance(one, list) else [one])}
    except (LookupError, TypeError, AttributeError):
        return value
    if not isinstance(value, str) or "string" in allowed:
        return value
    if (parsed := read_json(value)) is not None or value.strip() == "null":
        return parsed
    # A template that prints a value without `tojson` shows it as Python does, and its model learns that.
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if len(value) <= _MAX_LITERAL_CHARACTERS:
            return read_json(json.dumps(ast.literal_eval(value.strip())))
    return value


def whole_reply_call(text: str) -> ToolCall | None:
    """Reads Llama 3's call, which is the whole reply: JSON, `<function=name>JSON</function>`, or `name.call(...)`."""
    body = text.removeprefix("<|python_tag|>")
    if isinstance(bare := read_json(body), dict) and "name" in bare and bare.keys() & {"arguments", "parameters"}:
        return _from_json(bare)
    if custom := re.fullmatch(r"<function=([\w.-]++)>(\s*+\{.*)</function>", body, re.DOTALL):
        return _with_json_arguments(custom[1], custom[2])
    if body != text and (built_in := re.fullmatch(r"(\w++)\.call\((.*)\)", body, re.DOTALL)):
        _, *pairs = re.split(r'(?:^|", )(\w++)="', built_in[2].removesuffix('"'))
        return ToolCall(built_in[1], dict(zip(pairs[::2], pairs[1::2], strict=True)))
    return None


def tagged_call(body: str, parameters: Parameters) -> ToolCall:
    """Reads what is inside `<tool_call>`: Hermes' and Qwen3's JSON, Qwen3.5's XML, or GLM's keys and values."""
    body, arguments = body.strip(), {}
    if body.startswith("<function="):
        head, *written = body.removeprefix("<function=").split("<parameter=")
        name = head.partition(">")[0]
        for parameter in written:
            key, _, value = parameter.partition("</parameter>")[0].partition(">")
            arguments[key] = value.removeprefix("\n").removesuffix("\n")
        return ToolCall(name, typed(arguments, parameters.get(name)))
    head, *written = body.split("<arg_key>")
    name = head.strip()
    if not _NAME.fullmatch(name) or not written and parameters and name not in parameters:
        return _from_json(read_json(body))
    for parameter in written:
        key, _, rest = parameter.partition("</arg_key>")
        value, closed, _ = rest.partition("<arg_value>")[2].rpartition("</arg_value>")
        if not closed:
            return ToolCall(name, error="each <arg_key>...</arg_key> is followed by <arg_value>...</arg_value>")
        arguments[key.strip()] = value
    return ToolCall(name, typed(arguments, parameters.get(name)))


def _mistral(text: str) -> Iterator[ToolCall]:
    for written in text.split("[TOOL_CALLS]")[1:]:
        head, mark, arguments = written.partition("[ARGS]")
        if mark and _NAME.fullmatch(name := head.partition("[CALL_ID]")[0].strip()):
            yield _with_json_arguments(name, arguments)
        else:  # the older models write one JSON list
            listed = read_json(written)
            yield from map(_from_json, listed if isinstance(listed, list) else [listed])


def _harmony(text: str) -> Iterator[ToolCall]:
    for written in text.split(HARMONY_CALL)[1:]:
        recipient, _, arguments = written.partition("<|message|>")
        yield _with_json_arguments(recipient.removeprefix("functions."), arguments)


def _deepseek(text: str) -> Iterator[ToolCall]:
    for written in text.split("<｜tool▁call▁begin｜>")[1:]:
        name, _, arguments = written.partition("<｜tool▁call▁end｜>")[0].partition("<｜tool▁sep｜>")
        if name == "function" and not arguments.lstrip().startswith("{"):  # V3 and R1 fence the arguments
            name, _, fenced = arguments.partition("\n")
            arguments = fenced.strip().removeprefix("```json").removesuffix("```")
        yield _with_json_arguments(name.strip(), arguments)


def _deepseek_markup(text: str) -> Iterator[ToolCall]:
    for written in re.split('<｜DSML｜ ?invoke name="', text)[1:]:
        head, *parameters = re.split('<｜DSML｜ ?parameter name="', written)
        name, arguments = head.partition('"')[0], {}
        for parameter in parameters:
            attributes, _, value = parameter.partition("</｜DSML｜")[0].partition(">")
            is_json = 'string="false"' in attributes and (value.strip() == "null" or read_json(value) is not None)
            arguments[attributes.partition('"')[0]] = read_json(value) if is_json else value
        closed = re.search("</｜DSML｜ ?invoke>", written)
        yield ToolCall(name, arguments) if closed else ToolCall(name, error="the call was not closed")


def _gemma(text: str) -> Iterator[ToolCall]:
    """Gemma's arguments are JSON, but for bare keys and a token of its own around strings, which are not escaped."""
    for written in text.split("<|tool_call>")[1:]:
        name, brace, rest = written.partition("<tool_call|>")[0].partition("{")
        pieces = (brace + rest).split('<|"|>')
        pieces[1::2] = [json.dumps(string) for string in pieces[1::2]]
        for at in range(0, len(pieces), 2):
            quoted = re.sub(r'(?<=[{,])([^{}\[\],:"]++):', lambda key: f"{json.dumps(key[1].strip())}:", pieces[at])
            pieces[at] = re.sub(r"(?<=[:,\[])None\b", "null", quoted)
        yield _with_json_arguments(name.strip().removeprefix("call:"), "".join(pieces))


# By the mark that starts a reply's calls. Each reader takes the text from that mark on.
READERS: dict[str, Callable[[str], Iterator[ToolCall]]] = {
    "[TOOL_CALLS]": _mistral,
    HARMONY_CALL: _harmony,
    "<｜tool▁calls▁begin｜>": _deepseek,
    "<｜DSML｜": _deepseek_markup,
    "<|tool_call>": _gemma,
}


def _with_json_arguments(name: str, text: str) -> ToolCall:
    if isinstance(arguments := read_json(text), dict):
        return ToolCall(name, arguments)
    return ToolCall(name, error="the call's arguments cannot be read as an object of names and values")


def _from_json(written: Any) -> ToolCall:
    if not isinstance(written, dict) or not isinstance(written.get("name"), str):
        return ToolCall("", error=_FORM)
    arguments = written.get("arguments", written.get("parameters", {}))
    arguments = read_json(arguments) if isinstance(arguments, str) else arguments
    return (
        ToolCall(written["name"], arguments) if isinstance(arguments, dict) else ToolCall(written["name"], error=_FORM)
    )
