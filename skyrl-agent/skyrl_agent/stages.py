"""Calls a task's own methods on a runtime, in whichever process that is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

from skyrl_agent.agents.base import Agent
from skyrl_agent.config.schema import GeneratorConfig
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Assignment, Grade, Task
from skyrl_agent.tools.choosing import MakeTools
from skyrl_gym.data import Row
from skyrl_gym.error import Error, GradingError
from skyrl_gym.sandbox import SessionSettings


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
        given = await runtime.call(recipe.task.set_up, runtime, row)
        if not isinstance(given, Assignment):
            raise Error(f"{type(recipe.task).__name__}.set_up must return an Assignment")
        if recipe.agent.needs_workspace:
            await runtime.call(runtime.workspace)
        more = [await runtime.call(make, runtime) for make in recipe.tools]
        return replace(given, tools=[*given.tools, *more])

    async def collect(self, row: Row, reply: str) -> tuple[str, Row]:
        """Returns what is submitted, and the row as the task has left it."""
        submission = await self.runtime.call(self.recipe.task.collect, self.runtime, row, reply)
        if not isinstance(submission, str):
            raise Error(f"what is submitted must be text, not {type(submission).__name__}")
        return submission, row

    async def grade(self, row: Row, submission: str | None) -> Grade:
        given = await self.runtime.call(self.recipe.task.grade, self.runtime, row, submission)
        reward = given.reward if isinstance(given, Grade) else given
        if not isinstance(reward, Real) or not math.isfinite(reward):
            raise GradingError(f"the reward is {reward!r}, not a finite number")
        grade = given if isinstance(given, Grade) else Grade(given, given > 0)
        return Grade(float(grade.reward), bool(grade.success), dict(grade.metrics))
