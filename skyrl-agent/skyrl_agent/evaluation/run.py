"""Runs the episodes that an evaluation's folder still lacks, and writes the summary."""

import asyncio
import collections
import datetime
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from skyrl_agent.auto import AutoAgentRunner
from skyrl_agent.episode.policy import with_template_kwargs
from skyrl_agent.episode.result import OUTCOMES, VERSION, Result, save_result, write_whole
from skyrl_agent.evaluation.folder import claim, finished, held
from skyrl_agent.integrations.backends import Backend, backend_of
from skyrl_agent.plan import Plan
from skyrl_gym.error import ConfigError
from skyrl_gym.rollout import derive_seed

type Name = tuple[int, int]  # the row, and which of its samples
type Report = Callable[[collections.Counter[str], int], None]  # the outcomes so far, and how many there will be


@dataclass(frozen=True)
class _Line:
    """What the summary needs of an episode, so that the trajectories do not pile up in memory."""

    outcome: str
    reward: float | None
    submission: str | None
    failure: str | None

    @classmethod
    def of(cls, result: Result) -> "_Line":
        failure = result.trajectory.failure
        return cls(result.outcome, result.reward, result.submission, failure.message if failure else None)


class Evaluation:
    def __init__(self, plan: Plan, folder: Path, report: Report) -> None:
        if not plan.file.data.val_data:
            raise ConfigError("the key 'data.val_data' is required: it holds the rows to evaluate on")
        self._plan, self._folder, self._report, self._model = plan, folder, report, plan.file.model
        self._rows, samples = plan.rows("val_data"), plan.file.generator.eval_n_samples_per_prompt
        self._names = [(row, sample) for row in range(len(self._rows)) for sample in range(samples)]
        self._lines: dict[Name, _Line] = {}
        self._outcomes: collections.Counter[str] = collections.Counter()

    async def run(self) -> dict[str, Any]:
        backend = backend_of(self._plan.file)
        with held(self._folder):
            date = claim(self._folder, self._plan.file, self._rows)
            for name in self._names:
                if result := finished(self._path(name)):
                    self._count(name, result)
            if missing := [name for name in self._names if name not in self._lines]:
                await self._play_all(backend, missing, date)
            return self._sum_up()

    async def _play_all(self, backend: Backend, names: list[Name], date: datetime.date) -> None:
        async with backend.open(self._plan.file) as model:
            runner = AutoAgentRunner(self._plan, with_template_kwargs(model.policy, {}, date), model.context)
            self._report(self._outcomes, len(self._names))
            try:
                async with asyncio.TaskGroup() as group:
                    for name in names:
                        group.create_task(self._play(runner, name))
            except ExceptionGroup as errors:  # such as a full disk
                raise errors.exceptions[0] from None

    async def _play(self, runner: AutoAgentRunner, name: Name) -> None:
        generator = self._plan.file.generator
        params = replace(generator.sampling(training=False), seed=derive_seed(generator.seed, *name))
        result = await runner.play(self._rows[name[0]], params)
        save_result(result, self._path(name))
        self._count(name, result)
        self._report(self._outcomes, len(self._names))

    def first_failed(self, cause: str) -> str:
        """The first row whose episode failed with this message."""
        return next(self._rows[row].origin for row, sample in self._names if self._lines[row, sample].failure == cause)

    def _count(self, name: Name, result: Result) -> None:
        self._lines[name] = _Line.of(result)
        self._outcomes[result.outcome] += 1

    def _path(self, name: Name) -> Path:
        return self._folder / "episodes" / f"{name[0]:06}-{name[1]}.json"

    def _sum_up(self) -> dict[str, Any]:
        lines = [self._lines[name] for name in self._names]
        rewards = [line.reward for line in lines if line.reward is not None]
        summary = {
            "version": VERSION,
            "episodes": len(lines),
            **{outcome: self._outcomes[outcome] for outcome in OUTCOMES},
            "avg_reward": fmean(rewards) if rewards else None,
            "failures": dict(collections.Counter(line.failure for line in lines if line.failure).most_common(10)),
        }
        submitted = [(self._rows[row], sample, self._lines[row, sample].submission) for row, sample in self._names]
        for name, text in self._plan.recipe.task.reports(self._model, submitted).items():
            write_whole(self._folder / name, text)
        write_whole(self._folder / "summary.json", json.dumps(summary, indent=2) + "\n")
        return summary
