"""Runs a tool call that a model wrote, and builds the message that answers it."""

from collections.abc import Sequence
from typing import Any

from skyrl_gym.tools.call_formats import ToolCall
from skyrl_gym.tools.core import ToolFailure, ToolGroup
from skyrl_gym.tools.counts import count_call


def run_tool_call(groups: Sequence[ToolGroup], call: ToolCall) -> str:
    """Runs a call in the group that has its tool, and returns the result as text.

    The model's mistakes, such as an unknown tool or a missing argument, give a `ToolFailure`.
    """
    for group in groups:
        if call.error is None and call.name in group.get_tool_names():
            return group.call_as_model(call.name, call.arguments)
    count_call(failed=True)
    known = list(dict.fromkeys(name for group in groups for name in group.get_tool_names()))
    problem = call.error or f"there is no tool {call.name[:100]!r}; there are {known}"
    return ToolFailure(f"Error: {problem}")


def result_message(call: ToolCall, result: str) -> dict[str, Any]:
    """Wraps a tool's result in a message in the style of the call, native or tag-style."""
    if call.native:
        return {"role": "tool", "name": call.name, "content": str(result)}
    return {"role": "user", "content": f"<result>{result}</result>"}
