"""Turns an entry of a task file's `tools` into a function that builds the tool group for each episode."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_type_hints

import pydantic

from skyrl_agent.config.schema import Choice
from skyrl_agent.config.section import Section, beside
from skyrl_agent.runtime import Runtime
from skyrl_gym.error import ConfigError
from skyrl_gym.tools import close_tool_group
from skyrl_gym.tools.core import ToolGroup

TOOLS = {
    "python": "skyrl_gym.tools:PythonCodeExecutorToolGroup",
    "search": "skyrl_gym.tools:SearchToolGroup",
    "sql": "skyrl_gym.tools:SQLCodeExecutorToolGroup",
    "mcp": "skyrl_gym.tools:MCPToolGroup",
    "bash": "skyrl_agent.tools.shell:Shell",
    "editor": "skyrl_agent.tools.editor:Editor",
    "code_search": "skyrl_agent.tools.code_search:CodeSearch",
}
_PATHS = ("corpus", "db_file_path", "cwd")

type MakeTools = Callable[[Runtime], ToolGroup]


def choose_tools(choice: Choice, folder: Path, deadline: float) -> tuple[MakeTools, bool]:
    """Returns a function that builds the chosen tool group, and whether that group uses the workspace.

    The entry's keys go to the group's constructor. So does the episode's `workspace`, if the constructor asks for one.
    `deadline` is the number of seconds after which a call counts as broken.
    """
    if not choice.name:
        raise ConfigError("each entry of tools needs a name")
    group = choice.find("tool", TOOLS, folder)
    if not isinstance(group, type) or not issubclass(group, ToolGroup):
        raise ConfigError(f"tools: {choice.name} is not a subclass of skyrl_gym.tools.core.ToolGroup")
    parameters = inspect.signature(group).parameters
    given: dict[str, Any] = {"name": group.__name__} if "name" in parameters else {}
    for key, value in (choice.model_extra or {}).items():
        given[key] = beside(folder, value) if key in _PATHS and isinstance(value, str) else value
    if choice.name == "mcp":  # the server's files may be beside the task file
        given["cwd"] = given.get("cwd") or (str(folder) if given.get("command") else None)
    settings = _settings_of(group).checked(given, folder, f"tools.{choice.name}")
    arguments = {key: getattr(settings, key) for key in given}
    if isinstance(own := getattr(settings, "timeout", None), int | float) and own >= deadline:
        raise ConfigError(f"tools.{choice.name}: its timeout of {own:g} s must be under generator.tool_timeout")
    if "workspace" in parameters:
        return lambda runtime: group(workspace=runtime.workspace(), **arguments), True  # type: ignore[call-arg]
    trial = group(**arguments)  # a missing corpus or sandbox shows now, and not in every episode
    if inspect.iscoroutine(closing := close_tool_group(trial)):
        threading.Thread(target=asyncio.run, args=(closing,), daemon=True).start()
    return lambda runtime: group(**arguments), False


def _settings_of(group: type) -> type[Section]:
    hints, fields = get_type_hints(group.__init__), dict[str, Any]()  # type: ignore[misc]
    for name, parameter in inspect.signature(group).parameters.items():
        if name != "workspace" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            fields[name] = hints.get(name, Any), ... if parameter.default is parameter.empty else parameter.default
    return pydantic.create_model("Tool", __base__=_AnyTypes, **fields)


class _AnyTypes(Section):
    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)
