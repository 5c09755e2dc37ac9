"""Gives the model the tools of a Model Context Protocol (MCP) server."""

import contextlib
import functools
import importlib.util
import json
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skyrl_gym.copying import own_copy
from skyrl_gym.error import ConfigError, ServerError
from skyrl_gym.tools.clipping import clip
from skyrl_gym.tools.core import ToolFailure, ToolGroup
from skyrl_gym.tools.counts import count_call
from skyrl_gym.tools.mcp_settings import MCPSettings

if TYPE_CHECKING:
    from mcp import types

    from skyrl_gym.tools.mcp_connection import Connection

MAX_SCHEMA_CHARACTERS = 2**20  # of all the tools that are offered
MAX_ARGUMENT_BYTES = 2**20
MAX_ARGUMENT_DEPTH = 50


class MCPToolGroup(ToolGroup):
    """The tools of an MCP server: a `command` to start and talk to over stdio, or a `url` for streamable HTTP.

    Nothing starts until the tools are first listed or called. `tools` names those that the model may use. In the
    values of `env` and `headers`, `${NAME}` stands for that environment variable. Timeouts are in seconds.

    The command runs with your rights and in no sandbox, so take it from your config, never from a data row.
    """

    def __init__(
        self,
        *,
        command: str | None = None,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        tools: Sequence[str] | None = None,
        timeout: float = 30.0,
        start_timeout: float = 60.0,
        name: str = "MCPToolGroup",
    ) -> None:
        super().__init__(name)
        self._lock, self._closed = threading.Lock(), False
        self._connection: Connection | None = None
        if importlib.util.find_spec("mcp") is None:
            raise ConfigError("install the package 'mcp' (skyrl-gym's extra 'mcp')")
        self._functions: dict[str, dict[str, Any]] | None = None
        self._settings = MCPSettings.read(
            command=command,
            args=args,
            env=env or {},
            cwd=cwd,
            url=url,
            headers=headers or {},
            tools=tools,
            timeout=timeout,
            start_timeout=start_timeout,
        )

    def close(self) -> None:
        """Ends the session and any running call, and waits until the server's processes are gone."""
        with self._lock:
            self._closed, connection = True, self._connection
        if connection is not None:
            connection.close()

    def get_tool_names(self) -> list[str]:
        return list(self._offered())

    def get_tool(self, name: str) -> Callable[..., Any] | None:
        return functools.partial(self._call, name) if name in self._offered() else None

    def get_tool_schemas(self) -> list[dict[str, Any]]:
        """Each tool's JSON schema in OpenAI's form, as the server first listed it."""
        return [{"type": "function", "function": own_copy(function)} for function in self._offered().values()]

    def call_as_model(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Gives a model's arguments the types that the tool's schema asks for, and calls it. The server checks them."""
        try:
            if name not in self._offered():
                raise ValueError(f"there is no tool {name[:100]!r}; there are {self.get_tool_names()}")
            checked = _checked_arguments(self._offered()[name]["parameters"], arguments)
        except ValueError as error:
            count_call(failed=True)
            return ToolFailure(f"Error: {error}")
        return self.execute_tool(name, **checked)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> str:
        known = list(self._offered()[name]["parameters"]["properties"])
        if len(args) > len(known):
            raise TypeError(f"the tool '{name}' takes the arguments {known}, and was given {len(args)}")
        with self._connected() as connection:
            result = connection.call(name, dict(**dict(zip(known, args, strict=False)), **kwargs))
        text = _result_text(result)
        if result.is_error:
            text = clip(self._settings.redacted(text)) or "the tool failed"
            return ToolFailure(text if text.startswith("Error") else f"Error: {text}")
        return clip(text) or "(The tool returned nothing.)"

    def _offered(self) -> dict[str, dict[str, Any]]:
        if self._functions is None:
            with self._connected() as connection:
                listed = {tool.name: tool for tool in connection.tools()}
            label, wanted = self._settings.label, self._settings.tools or list(listed)
            if missing := [name for name in wanted if name not in listed]:
                raise ConfigError(f"{label} has no tool '{missing[0]}'; it has {clip(str(list(listed)), 1000)}")
            functions = {name: _function(listed[name]) for name in wanted}
            if len(json.dumps(functions, ensure_ascii=False)) > MAX_SCHEMA_CHARACTERS:
                raise ConfigError(f"{label} has over {MAX_SCHEMA_CHARACTERS} characters of schemas; name fewer 'tools'")
            self._functions = functions
        return self._functions

    @contextlib.contextmanager
    def _connected(self) -> Iterator["Connection"]:
        from skyrl_gym.tools.mcp_connection import Connection  # the SDK takes a second to import

        with self._lock:
            if self._closed:
                raise ServerError(f"{self._settings.label} was closed; if episodes share its group, set shared = True")
            if self._connection is None:
                self._connection = Connection(self._settings)
                weakref.finalize(self, self._connection.stop)
            connection = self._connection
        try:
            yield connection
        except ServerError:
            with self._lock:  # the next call starts anew, so that one failure does not spoil a shared group for good
                if self._connection is connection:
                    self._connection = None
            raise


def _function(tool: "types.Tool") -> dict[str, Any]:
    given = tool.input_schema.get("properties") or {}
    properties = {key: one if isinstance(one, dict) else {} for key, one in given.items()}  # `true` is a schema too
    parameters = {**tool.input_schema, "properties": properties}
    return {"name": tool.name, "description": (tool.description or "").strip(), "parameters": parameters}


def _checked_arguments(schema: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a model's arguments, or raises a `ValueError` that the model can act on.

    What the protocol cannot carry is refused here, since it would break the session and pass for the server's fault.
    """
    if missing := [key for key in schema.get("required") or () if key not in arguments]:
        raise ValueError("; ".join(f"{key}: Field required" for key in missing))
    checked = {key: _converted(value, schema["properties"].get(key, {})) for key, value in arguments.items()}
    level: list[Any] = [checked]
    for _ in range(MAX_ARGUMENT_DEPTH):
        containers = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        level = [value for values in containers for value in values]
    if level:
        raise ValueError(f"the arguments are nested more than {MAX_ARGUMENT_DEPTH} deep")
    try:
        size = len(json.dumps(checked, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError):
        raise ValueError("the arguments must be JSON, with valid Unicode and finite numbers") from None
    if size > MAX_ARGUMENT_BYTES:
        raise ValueError(f"the arguments have over {MAX_ARGUMENT_BYTES} bytes")
    return checked


def _converted(value: Any, schema: Mapping[str, Any]) -> Any:
    """Tags carry only text, so a number, a list or an object may arrive as JSON in a string."""
    kinds = _types(schema)
    if isinstance(value, str) and kinds and "string" not in kinds:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return str(value) if type(value) in (int, float) and kinds - {"null"} == {"string"} else value


def _types(schema: Mapping[str, Any]) -> set[str]:
    kind = schema.get("type") or []
    options = [one for key in ("anyOf", "oneOf") for one in schema.get(key) or () if isinstance(one, dict)]
    found = [_types(option) for option in options]
    return set([kind] if isinstance(kind, str) else kind).union(*found if all(found) else ())


def _result_text(result: "types.CallToolResult") -> str:
    parts = [_content_text(part) for part in result.content]
    if result.structured_content is not None and not any(part.type == "text" for part in result.content):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts)


def _content_text(part: "types.ContentBlock") -> str:
    """A result is text, so of anything else the model is told only what it was."""
    if part.type == "text":
        return part.text
    if part.type == "resource":
        return getattr(part.resource, "text", f"[binary resource {part.resource.uri}, not shown]")
    if part.type == "resource_link":
        return f"[resource {part.name}: {part.uri}]"
    return f"[{part.mime_type}, not shown]"
