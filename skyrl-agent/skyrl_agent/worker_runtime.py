"""A runtime whose task, tools and grader are in a worker process. The agent and the model stay in this one."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from skyrl_agent.deadline import to_the_end, within
from skyrl_agent.runtime import CLOSE_SECONDS, Runtime
from skyrl_agent.stages import Recipe, Stages
from skyrl_agent.tasks.base import Assignment, Grade
from skyrl_gym.data import Row
from skyrl_gym.error import ConfigError, Error
from skyrl_gym.isolation import Diverged, Remote
from skyrl_gym.tools.core import ToolGroup

logger = logging.getLogger(__name__)


class WorkerRuntime(Runtime):
    """Has the methods of `Stages`, and passes each on to a `HostedRuntime`.

    It is also an ordinary runtime, for an agent that must share one with its task.
    """

    def __init__(self, recipe: Recipe, remote: Remote) -> None:
        super().__init__(recipe.sandbox)
        self.diverged = False  # if so, its episode must start again
        self.give_time: Callable[[float], None] | None = None  # is told of seconds that another's fault has cost
        self._limits, self._remote, self._task = recipe.limits, remote, type(recipe.task).__name__
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._hosts_the_task, self._one_at_a_time = False, asyncio.Lock()
        self._tool_calls: set[concurrent.futures.Future[Any]] = set()

    async def open(self, row: Row) -> None:
        self._hosts_the_task = True
        await self._call(f"{self._task}.open", self._limits.set_up_timeout, "open", row)
        self.keep()

    async def set_up(self, row: Row) -> Assignment:
        assignment, groups = await self._call(f"{self._task}.set_up", self._limits.set_up_timeout, "set_up", row)
        return replace(assignment, tools=[_Tools(self, at, *group) for at, group in enumerate(groups)])

    async def collect(self, row: Row, reply: str) -> tuple[str, Row]:
        return await self._call(f"{self._task}.collect", self._limits.tool_timeout, "collect", reply)

    async def grade(self, row: Row, submission: str | None) -> Grade:
        return await self._call(f"{self._task}.grade", self._limits.grade_timeout, "grade", row, submission)

    def call_tool(self, group: int, method: str, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Calls a method of a tool group in the worker. It blocks, as the tool itself would."""
        if threading.get_ident() == self._loop_thread:
            raise Error(f"the tool '{name}' blocks; call it through `await runtime.call(...)`")
        arguments = group, method, name, args, kwargs
        calling = self._call(f"the tool '{name}'", self._limits.tool_timeout, "call_tool", *arguments)
        self._tool_calls.add(future := asyncio.run_coroutine_threadsafe(calling, self._loop))
        try:
            return future.result()
        finally:
            self._tool_calls.discard(future)

    def open_workspace(self, folder: Path | None, workdir: str = "/workspace", **changes: Any) -> Any:
        return self._refuse() if self._hosts_the_task else super().open_workspace(folder, workdir, **changes)

    async def reset(self) -> None:
        await super().reset()
        if self._hosts_the_task:
            self.give_time = None
            self._remote.forget_calls(keep=1)  # `open`
            with contextlib.suppress(Error, Diverged):  # if that ended the worker, the next call opens it anew
                await self._call("cleaning up", CLOSE_SECONDS, "reset")
            self._remote.forget_calls(keep=1)

    async def close(self) -> None:
        for future in list(self._tool_calls):
            future.cancel()
        try:
            await super().close()
        finally:
            await to_the_end(self._close_remote())

    async def _close_remote(self) -> None:
        try:
            async with self._one_at_a_time:
                await self._remote.close("cleaning up", CLOSE_SECONDS)
        except Error as error:
            logger.warning("cleaning up after an episode failed: %s", error)

    async def _call(self, name: str, seconds: float, method: str, *arguments: Any) -> Any:
        async with self._one_at_a_time:
            before = self._remote.seconds_lost
            try:
                return await self._remote.call(name, seconds, "run", name, seconds, method, *arguments)
            except Diverged:
                self.diverged = True
                raise
            finally:
                if self.give_time is not None:
                    self.give_time(self._remote.seconds_lost - before)

    def _refuse(self) -> NoReturn:
        raise ConfigError("the workspace is in a worker process, out of the agent's reach; unset generator.env_workers")


class _Tools(ToolGroup):
    """Stands in for a tool group in the worker."""

    def __init__(self, runtime: WorkerRuntime, at: int, name: str, tools: list[str], schemas: list[Any]) -> None:
        super().__init__(name)
        self._runtime, self._at, self._tools, self._schemas = runtime, at, tools, schemas

    def get_tool_names(self) -> list[str]:
        return self._tools

    def get_tool_schemas(self) -> list[dict[str, Any]]:
        return self._schemas

    def get_tool(self, name: str) -> Callable[..., Any] | None:
        return (lambda *args, **kwargs: self.execute_tool(name, *args, **kwargs)) if name in self._tools else None

    def execute_tool(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._runtime.call_tool(self._at, "execute_tool", name, args, kwargs)

    def call_as_model(self, name: str, arguments: Mapping[str, Any]) -> str:
        return self._runtime.call_tool(self._at, "call_as_model", name, (arguments,), {})


class HostedRuntime:
    """The worker's side, which holds the real runtime and tools."""

    def __init__(self, recipe: Recipe) -> None:
        self._runtime = Runtime(recipe.sandbox)
        self._stages = Stages(recipe, self._runtime)

    async def run(self, name: str, seconds: float, method: str, *arguments: Any) -> Any:
        methods: dict[str, Callable[..., Awaitable[Any]]] = {
            "open": self._stages.open,
            "set_up": self._set_up,
            "call_tool": self._call_tool,
            "collect": lambda reply: self._stages.collect(self._row, reply),
            "grade": self._stages.grade,
            "reset": self._runtime.reset,
        }
        return await within(seconds, name, methods[method](*arguments))

    async def close(self) -> None:
        await self._runtime.close()

    async def _set_up(self, row: Row) -> tuple[Assignment, list[Any]]:
        given = await self._stages.set_up(row)
        self._row, self._groups = row, given.tools
        groups = [(group.get_name(), group.get_tool_names(), group.get_tool_schemas()) for group in given.tools]
        return replace(given, tools=()), groups

    async def _call_tool(self, at: int, method: str, name: str, args: Any, kwargs: Any) -> Any:
        return await self._runtime.call(lambda: getattr(self._groups[at], method)(name, *args, **kwargs))
