"""An episode's tools: describing them, finding the calls in a reply, and running those."""

import collections
import json
from collections.abc import Sequence
from typing import Any

from skyrl_agent.deadline import within
from skyrl_agent.episode.episode import Episode
from skyrl_agent.runtime import Runtime
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import ConfigError
from skyrl_gym.tags import after_thinking
from skyrl_gym.tools import ToolCall, parse_tool_calls, result_message, run_tool_call
from skyrl_gym.tools.core import ToolFailure, ToolGroup


class Toolbox:
    def __init__(self, groups: Sequence[ToolGroup]) -> None:
        self._groups = groups
        self.schemas = [schema for group in groups for schema in group.get_tool_schemas()]
        self.names = [schema["function"]["name"] for schema in self.schemas]
        if twice := [name for name, count in collections.Counter(self.names).items() if count > 1]:
            raise ConfigError(f"two tools are named '{twice[0]}'")

    def described_as_tags(self) -> str:
        lines = [_described(schema["function"]) for schema in self.schemas]
        return "\n".join(["To call a tool, write it as shown here and wait for the result.", *lines]) if lines else ""

    def calls(self, reply: str) -> list[ToolCall]:
        """Finds the tool calls in a reply. A call that was opened and never closed is returned as malformed."""
        if not self.names:
            return []
        if calls := parse_tool_calls(reply, self.schemas):
            return calls
        text = after_thinking(reply)
        return [
            ToolCall(name, native=False, error=f"<{name}> was not closed with </{name}>")
            for name in ("tool_call", *self.names)
            if f"<{name}>" in text
        ][:1]

    async def answer(self, calls: Sequence[ToolCall], episode: Episode, runtime: Runtime) -> ConversationType:
        """Runs the calls in order, and returns their results as messages for the model.

        A tool that raises or exceeds `tool_timeout` counts as broken infrastructure, not as the model's mistake.
        """
        messages, metrics = [], episode.trajectory.metrics
        for call in calls:
            if episode.seconds_left <= 0:
                break
            running = runtime.call(run_tool_call, self._groups, call)
            result = await within(episode.limits.tool_timeout, f"the tool '{call.name[:100]}'", running)
            metrics["tool_calls"] += 1
            metrics["tool_errors"] += isinstance(result, ToolFailure)
            messages.append(result_message(call, result))
        return messages


def _described(function: dict[str, Any]) -> str:
    name, known = function["name"], function["parameters"].get("properties", {})
    required = function["parameters"].get("required") or list(known)[:1]
    forms = [f"<{name}>{required[0]}</{name}>"] if len(required) == 1 else []
    if len(known) != 1:
        forms.append(f"<{name}>{json.dumps(dict.fromkeys(known, '...')) if known else ''}</{name}>")
    details = [f"  {key}: {one['description']}" for key, one in known.items() if one.get("description")]
    return "\n".join([f"{' or '.join(forms)}: {function['description']}", *details])
