"""Runs an episode's three stages: set-up, running and grading. An error in one becomes the trajectory's failure."""

import time
from collections.abc import Awaitable, Callable, Hashable

from skyrl_agent.agents.memagent import MemAgent
from skyrl_agent.agents.program import Program
from skyrl_agent.agents.react import ReAct
from skyrl_agent.deadline import within
from skyrl_agent.episode.episode import Broken, Cut, Episode
from skyrl_agent.episode.policy import Policy
from skyrl_agent.episode.result import Result
from skyrl_agent.runtime import Runtime
from skyrl_agent.stages import Recipe, Stages
from skyrl_agent.tasks.base import Assignment
from skyrl_agent.worker_runtime import WorkerRuntime
from skyrl_gym.data import Row
from skyrl_gym.error import Error
from skyrl_gym.isolation import DeadlineError, Remote
from skyrl_gym.rollout import Failure, SamplingParams, describe


class EpisodeJob:
    def __init__(
        self,
        recipe: Recipe,
        policy: Policy,
        row: Row,
        params: SamplingParams,
        remote: Callable[[], Remote] | None = None,
    ) -> None:
        """`remote` makes an object in a worker process, for each runtime. Without it, everything runs here."""
        self.diverged = False  # if so, it lost its worker to another's fault, and must start again
        self._remote = remote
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
        return Runtime(self._recipe.sandbox) if self._remote is None else WorkerRuntime(self._recipe, self._remote())

    async def set_up(self, runtime: Runtime) -> bool:
        if self.result.trajectory.failure:
            return False
        return await self._stage("set_up", self._recipe.limits.set_up_timeout, runtime, self._set_up(runtime))

    async def run(self, runtime: Runtime) -> bool:
        limits = self._recipe.limits  # a tool call may start just before the time is up, and collecting follows it
        ran = await self._stage("run", limits.max_seconds + 2 * limits.tool_timeout, runtime, self._run(runtime))
        return await self.grade(runtime) if ran and self._recipe.task.grades_on_same_runtime else ran

    async def grade(self, runtime: Runtime) -> bool:
        if self.result.reward is not None:  # on the runtime that it ran on
            return True
        return await self._stage("grade", self._recipe.limits.grade_timeout, runtime, self._grade(runtime))

    async def _set_up(self, runtime: Runtime) -> None:
        stages = self._stages(runtime, beside_agent=True)
        if not runtime.opened:
            await stages.open(self._row)
        self._assignment = await stages.set_up(self._row)

    async def _run(self, runtime: Runtime) -> None:
        recipe, trajectory = self._recipe, self.result.trajectory
        episode = Episode(self._policy, recipe.limits, self._params, trajectory)
        if (seconds := self._assignment.max_seconds) is not None:
            episode._give_time(min(seconds - recipe.limits.max_seconds, 0))
        if isinstance(runtime, WorkerRuntime):
            runtime.give_time = episode._give_time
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
        self.result.submission, self._row = await self._stages(runtime, beside_agent=True).collect(self._row, reply)

    async def _grade(self, runtime: Runtime) -> None:
        stages = self._stages(runtime, beside_agent=self._recipe.task.grades_on_same_runtime)
        grade = await stages.grade(self._row, self.result.submission)
        self.result.log = "" if grade.success else grade.log
        if grade.fault:
            raise Broken("reward", grade.fault)
        self.result.trajectory.metrics |= grade.metrics
        self.result.score(grade.reward, grade.success)

    def _stages(self, runtime: Runtime, *, beside_agent: bool) -> Stages | WorkerRuntime:
        """Where the task's methods run: in the worker, unless the agent may reach into their runtime.

        `program` does, and a user's own agent may. For that one, the task file must ask for workers.
        """
        agent, asked = self._recipe.agent, bool(self._recipe.limits.env_workers)
        keeps_out = type(agent).run in (ReAct.run, MemAgent.run) or asked and not isinstance(agent, Program)
        if isinstance(runtime, WorkerRuntime) and (keeps_out or not beside_agent):
            return runtime
        return Stages(self._recipe, runtime)

    async def _stage(self, name: str, seconds: float, runtime: Runtime, work: Awaitable[None]) -> bool:
        started = time.monotonic()
        try:
            await within(seconds, f"the episode's stage '{name}'", work)
        except Broken as broken:
            self.result.fail(broken.failure)
        except DeadlineError as late:
            self.result.fail(Failure("timeout", str(late)))
        except Exception as error:
            self.result.fail(Failure("reward" if name == "grade" else "environment", describe(error)))
        self.result.trajectory.metrics[f"{name}_seconds"] = time.monotonic() - started
        self.diverged |= isinstance(runtime, WorkerRuntime) and runtime.diverged
        return self.result.trajectory.failure is None and not self.diverged
