"""Runs a taskset's tools in this process. verifiers would serve each toolset from a process of its own."""

import asyncio
import contextlib
import copy
import inspect
import json
from collections.abc import AsyncIterator
from typing import Any

from verifiers.v1.utils.decorators import discover_decorated

from skyrl_gym.error import ConfigError
from skyrl_gym.tools.calls import ToolCall
from skyrl_gym.tools.counts import count_call
from skyrl_gym.tools.schema import checked_arguments, tool_schema


class Toolbox:
    def __init__(self) -> None:
        self._tools: dict[str, Any] = {}
        self.schemas: list[dict[str, Any]] = []

    @contextlib.asynccontextmanager
    async def serving(self, loaded: Any, task: Any, state: Any) -> AsyncIterator[None]:
        if loaded.shared_toolsets is None:
            taskset = loaded.env.taskset
            loaded.shared_toolsets = asyncio.ensure_future(_set_up(taskset.toolsets(taskset.config)))
        shared = [copy.copy(toolset) for toolset in await asyncio.shield(loaded.shared_toolsets)]
        own = await _set_up(task.toolsets(task.config))
        async with contextlib.AsyncExitStack() as stack:
            for toolset in own:
                await stack.enter_async_context(toolset._exit_stack)
                await toolset.setup_task(task.data)
            for toolset in (*shared, *own):
                toolset._inert_state = state  # what `toolset.state` gives outside a served call
                for method in discover_decorated(toolset, "tool"):
                    name = "_".join(
                        filter(None, [toolset.server_name, getattr(method, "tool_name", None) or method.__name__])
                    )
                    self._tools[name] = method
                    self.schemas.append(tool_schema(name, method.__func__)["function"])
            yield

    async def call(self, call: ToolCall) -> str:
        """Runs a tool call and returns its result as text. As over MCP, an error that the tool raises is its result."""
        try:
            if call.error is not None or call.name not in self._tools:
                raise ValueError(call.error or f"there is no tool {call.name[:100]!r}; there are {list(self._tools)}")
            method = self._tools[call.name]
            result = await asyncio.to_thread(method, **checked_arguments(method.__func__, call.arguments))
            result = await result if inspect.isawaitable(result) else result
        except Exception as error:
            count_call(failed=True)
            return f"Error: {error}"
        count_call(failed=False)
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


async def _set_up(toolsets: list[Any]) -> list[Any]:
    for toolset in toolsets:
        config = toolset.config
        local = getattr(getattr(config, "runtime", None), "type", "subprocess") == "subprocess"
        if not local or getattr(config, "url", None) or getattr(config, "colocated", False):
            raise ConfigError(
                f"the verifiers toolset {type(toolset).__name__} must run elsewhere, which is not offered"
            )
        await toolset.setup()
    return toolsets
