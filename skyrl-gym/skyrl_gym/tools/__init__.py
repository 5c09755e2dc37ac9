"""The tools that a model can call, and the code that parses and runs its calls."""

import importlib
from typing import TYPE_CHECKING, Any

from skyrl_gym.tools.call_formats import ToolCall
from skyrl_gym.tools.calls import parse_tool_calls, split_calls
from skyrl_gym.tools.clipping import clip
from skyrl_gym.tools.ownership import close_tool_group
from skyrl_gym.tools.running import result_message, run_tool_call

if TYPE_CHECKING:
    from skyrl_gym.tools.index import Index, read_corpus
    from skyrl_gym.tools.mcp_group import MCPToolGroup
    from skyrl_gym.tools.python import PythonCodeExecutorToolGroup
    from skyrl_gym.tools.search import SearchToolGroup
    from skyrl_gym.tools.sql import SQLCodeExecutorToolGroup

__all__ = [
    "Index",
    "MCPToolGroup",
    "PythonCodeExecutorToolGroup",
    "SQLCodeExecutorToolGroup",
    "SearchToolGroup",
    "ToolCall",
    "clip",
    "close_tool_group",
    "parse_tool_calls",
    "read_corpus",
    "result_message",
    "run_tool_call",
    "split_calls",
]

_MODULES = {
    "Index": "index",
    "read_corpus": "index",
    "MCPToolGroup": "mcp_group",
    "PythonCodeExecutorToolGroup": "python",
    "SearchToolGroup": "search",
    "SQLCodeExecutorToolGroup": "sql",
}


def __getattr__(name: str) -> Any:
    # Each brings libraries that the others do not need.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
