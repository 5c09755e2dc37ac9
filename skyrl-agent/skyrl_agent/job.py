"""Runs an episode's three stages: set-up, running and grading. An error in one becomes the trajectory's failure."""

import math
import time
from collections.abc import Awaitable, Hashable, Sequence
from dataclasses import dataclass, replace
from numbers import Real

from skyrl_agent.agents.base import Agent
from skyrl_agent.config.schema import GeneratorConfig
from skyrl_agent.deadline import Late, within
from skyrl_agent.episode.episode import Broken, Cut, Episode
from skyrl_agent.episode.policy import Policy
from skyrl_agent.episode.result import Result
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Assignment, Grade, Task
from skyrl_agent.tools.choosing import MakeTools
from skyrl_gym.data import Row
from skyrl_gym.error import Error, GradingError
from skyrl_gym.rollout import Failure, SamplingParams, describe
from skyrl_gym.sandbox import SessionSettings


@dataclass(frozen=True)
class Recipe:
    """What all the episodes of a task file share."""

    agent: Agent
    task: Task
    tools: Sequence[MakeTools]
    limits: GeneratorConfig
    sandbox: SessionSettings


class EpisodeJob:
    def __init__(self, recipe: Recipe, policy: Policy, row: Row, params: SamplingParams) -> None:
        self.result = Result()
        self._recipe, self._policy, self._row, self._params = recipe, policy, row, params
        self._assignment = Assignment(row.prompt)
        try:
            self._key = recipe.task.runtime_key(row)
        except Exception as error:
            self._key = None
            self.result.fail(Failure("environment", describe(error)))

    @property
    def key(self) -> Hashable:
        return self._key

    def new_runtime(self) -> Runtime:
        return Runtime(self._recipe.sandbox)

    async def set_up(self, runtime: Runtime) -> bool:
        if self.result.trajectory.failure:
            return False
        return await self._stage("set_up", self._recipe.limits.set_up_timeout, self._set_up(runtime))

    async def run(self, runtime: Runtime) -> bool:
        limits = self._recipe.limits  # a tool call may start just before the time is up, and collecting follows it
        return await self._stage("run", limits.max_seconds + 2 * limits.tool_timeout, self._run(runtime))

    async def grade(self, runtime: Runtime) -> bool:
        return await self._stage("grade", self._recipe.limits.grade_timeout, self._grade(runtime))

    async def _set_up(self, runtime: Runtime) -> None:
        recipe = self._recipe
        if not runtime.opened:
            await runtime.call(recipe.task.open, runtime, self._row)
            runtime.keep()
        given = await runtime.call(recipe.task.set_up, runtime, self._row)
        if not isinstance(given, Assignment):
            raise Error(f"{type(recipe.task).__name__}.set_up must return an Assignment")
        if recipe.agent.needs_workspace:
            await runtime.call(runtime.workspace)
        more = [await runtime.call(make, runtime) for make in recipe.tools]
        self._assignment = replace(given, tools=[*given.tools, *more])

    async def _run(self, runtime: Runtime) -> None:
        recipe, trajectory = self._recipe, self.result.trajectory
        episode = Episode(self._policy, recipe.limits, self._params, trajectory)
        try:
            reply = await recipe.agent.run(episode, self._assignment, runtime)
        except Cut as cut:
            if not trajectory.metrics["turns"]:
                kind = "timeout" if cut.ended_by == "max_seconds" else "prompt_too_long"
                raise Broken(kind, f"{cut} before the first reply") from None
            reply = episode.last_reply
            self.result.cut(cut.ended_by, recipe.limits.mask_cut)
        if not trajectory.metrics["turns"]:
            raise Error("the agent ended without a reply from the model")
        submission = await runtime.call(recipe.task.collect, runtime, self._row, reply)
        if not isinstance(submission, str):
            raise Error(f"what is submitted must be text, not {type(submission).__name__}")
        self.result.submission = submission

    async def _grade(self, runtime: Runtime) -> None:
        given = await runtime.call(self._recipe.task.grade, runtime, self._row, self.result.submission)
        reward = given.reward if isinstance(given, Grade) else given
        if not isinstance(reward, Real) or not math.isfinite(reward):
            raise GradingError(f"the reward is {reward!r}, not a finite number")
        grade = given if isinstance(given, Grade) else Grade(given, given > 0)
        self.result.trajectory.metrics |= grade.metrics
        self.result.score(float(grade.reward), bool(grade.success))

    async def _stage(self, name: str, seconds: float, work: Awaitable[None]) -> bool:
        started = time.monotonic()
        try:
            await within(seconds, f"the episode's stage '{name}'", work)
        except Broken as broken:
            self.result.fail(broken.failure)
        except Late as late:
            self.result.fail(Failure("timeout", str(late)))
        except Exception as error:
            self.result.fail(Failure("reward" if name == "grade" else "environment", describe(error)))
        self.result.trajectory.metrics[f"{name}_seconds"] = time.monotonic() - started
        return self.result.trajectory.failure is None
