"""`skyrl-agent check`: finds the rows whose own solution does not pass, or that pass with no work at all."""

import asyncio
import collections
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from skyrl_agent.deadline import within
from skyrl_agent.episode.result import VERSION, write_whole
from skyrl_agent.evaluation.run import Report
from skyrl_agent.plan import Plan
from skyrl_agent.runtime import Runtime
from skyrl_agent.stages import Stages
from skyrl_gym.data import Row
from skyrl_gym.error import ConfigError
from skyrl_gym.rollout import describe


@dataclass(frozen=True)
class Finding:
    row: Row
    problem: str | None  # why it cannot be trained on
    log: Path | None


class Check:
    def __init__(self, plan: Plan, folder: Path, jobs: int, report: Report) -> None:
        data = plan.file.data
        if not data.train_data and not data.val_data:
            raise ConfigError("the key 'data.train_data' or 'data.val_data' is required: it holds the rows to check")
        if folder.exists() and any(folder.iterdir()) and not (folder / "check.json").exists():
            raise ConfigError(f"{folder} holds other files; give an empty or new folder as --output-dir")
        self._plan, self._folder, self._report, self._slots = plan, folder, report, asyncio.Semaphore(jobs)
        self._sources = {source: plan.unchecked_rows(source) for source in (*data.train_data, *data.val_data)}
        self._counts: collections.Counter[str] = collections.Counter()

    async def run(self) -> list[Finding]:
        """Tries every row, and writes the report and the rows that can be trained on."""
        shutil.rmtree(self._folder / "logs", ignore_errors=True)
        (self._folder / "logs").mkdir(parents=True)
        write_whole(self._folder / "check.json", json.dumps({"version": VERSION}))  # it marks the folder as ours
        rows = [(source, row) for source, rows in self._sources.items() for row in rows]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._try(number, row, len(rows))) for number, (_, row) in enumerate(rows)]
        findings = [task.result() for task in tasks]
        for key in ("train_data", "val_data"):
            if sources := getattr(self._plan.file.data, key):
                pairs = zip(rows, findings, strict=True)
                good = [one.row for (source, _), one in pairs if source in sources and one.problem is None]
                write_whole(self._folder / f"{key}.jsonl", "".join(map(self._line, good)))
        bad = [one for one in findings if one.problem]
        listed = [{"origin": one.row.origin, "problem": one.problem, "log": one.log and one.log.name} for one in bad]
        report = {"version": VERSION, "rows": len(findings), "untrainable": listed}
        write_whole(self._folder / "check.json", json.dumps(report, indent=2) + "\n")
        return findings

    async def _try(self, number: int, row: Row, total: int) -> Finding:
        async with self._slots:
            problem, log = await self._problem(row)
        if path := self._folder / "logs" / f"{number:06}.log" if log else None:
            write_whole(path, log.encode(errors="replace").decode())
        self._counts["untrainable" if problem else "trainable"] += 1
        self._report(self._counts, total)
        return Finding(row, problem, path)

    async def _problem(self, row: Row) -> tuple[str | None, str]:
        """Why the row cannot be trained on, and the grader's log that shows it."""
        recipe = self._plan.recipe
        for solved in (True, False):
            runtime, seconds = Runtime(recipe.sandbox), recipe.limits.set_up_timeout + recipe.limits.grade_timeout
            try:
                await runtime.call(recipe.task.check, row)
                grade = await within(seconds, "the trial", Stages(recipe, runtime).try_out(row, solved))
            except Exception as error:
                return describe(error), ""
            finally:
                await runtime.close()
            if grade.fault or grade.success != solved:
                return (
                    grade.fault or f"{'its solution' if solved else 'doing nothing'} scores {grade.reward:g}",
                    grade.log,
                )
        return None, ""

    def _line(self, row: Row) -> str:
        """The row, with its prompt in the column that this task file reads it from."""
        prompt = row.prompt[0]["content"] if row.is_text else row.prompt
        column = self._plan.columns.get("prompt", "prompt")
        return json.dumps({**row.extras, column: prompt}, default=str) + "\n"
