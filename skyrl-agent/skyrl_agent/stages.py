"""Calls a task's own methods on a runtime, in whichever process that is."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from skyrl_agent.agents.base import Agent
from skyrl_agent.config.schema import GeneratorConfig
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Assignment, Grade, Task
from skyrl_agent.tools.choosing import MakeTools
from skyrl_gym.data import Row
from skyrl_gym.error import Error, GradingError
from skyrl_gym.sandbox import SessionSettings
from skyrl_gym.tools import close_tool_group
from skyrl_gym.tools.core import ToolGroup


@dataclass(frozen=True)
class Recipe:
    """What all the episodes of a task file share."""

    agent: Agent
    task: Task
    tools: Sequence[MakeTools]
    limits: GeneratorConfig
    sandbox: SessionSettings


@dataclass(frozen=True)
class Stages:
    recipe: Recipe
    runtime: Runtime

    async def open(self, row: Row) -> None:
        await self.runtime.call(self.recipe.task.open, self.runtime, row)
        self.runtime.keep()

    async def set_up(self, row: Row) -> Assignment:
        recipe, runtime = self.recipe, self.runtime
        lasting = {*map(id, runtime.state.values())}  # what `open` made serves the next episode too
        given = await runtime.call(recipe.task.set_up, runtime, row)
        if not isinstance(given, Assignment):
            raise Error(f"{type(recipe.task).__name__}.set_up must return an Assignment")
        for group in given.tools:
            if id(group) not in {*lasting, *map(id, vars(recipe.task).values())}:
                self._close_later(group)
        if recipe.agent.needs_workspace:
            await runtime.call(runtime.workspace)
        tools = [*given.tools, *[await runtime.call(self._made, make) for make in recipe.tools]]
        for group in tools:  # an MCP server starts here, which blocks
            await runtime.call(group.get_tool_names)
        return replace(given, tools=tools)

    async def collect(self, row: Row, reply: str) -> tuple[str, Row]:
        """Returns what is submitted, and the row as the task has left it."""
        submission = await self.runtime.call(self.recipe.task.collect, self.runtime, row, reply)
        if not isinstance(submission, str):
            raise Error(f"what is submitted must be text, not {type(submission).__name__}")
        return submission, row

    async def grade(self, row: Row, submission: str | None) -> Grade:
        return _checked(await self.runtime.call(self.recipe.task.grade, self.runtime, row, submission))

    async def try_out(self, row: Row, solved: bool) -> Grade:
        return _checked(await self.runtime.call(self.recipe.task.try_out, self.runtime, row, solved))

    def _made(self, make: MakeTools) -> ToolGroup:
        self._close_later(group := make(self.runtime))
        return group

    def _close_later(self, group: ToolGroup) -> None:
        self.runtime.on_close(functools.partial(close_tool_group, group))


def _checked(given: Any) -> Grade:
    reward = given.reward if isinstance(given, Grade) else given
    if not isinstance(reward, Real) or not math.isfinite(reward):
        raise GradingError(f"the reward is {reward!r}, not a finite number")
    grade = given if isinstance(given, Grade) else Grade(given, given > 0)
    return Grade(float(grade.reward), bool(grade.success), dict(grade.metrics), grade.log, grade.fault)
