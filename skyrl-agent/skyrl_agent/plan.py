"""Builds and checks all of a task file that needs no model, so that a mistake in it shows before one is loaded."""

import functools
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from skyrl_agent.agents import AGENTS
from skyrl_agent.agents.base import Agent
from skyrl_agent.config.reading import TaskSource, load_task
from skyrl_agent.config.schema import Choice, SandboxConfig, TaskFile
from skyrl_agent.dispatcher import DISPATCHERS
from skyrl_agent.dispatcher.base import Dispatcher
from skyrl_agent.stages import Recipe
from skyrl_agent.tasks import TASKS
from skyrl_agent.tasks.base import Task
from skyrl_agent.tools.choosing import choose_tools
from skyrl_agent.worker_runtime import HostedRuntime
from skyrl_gym.data import Row, read_rows, to_row, with_progress
from skyrl_gym.error import ConfigError, DataError
from skyrl_gym.isolation import Workers
from skyrl_gym.rollout import describe


class Plan:
    def __init__(self, source: TaskSource, overrides: Iterable[str] = ()) -> None:
        self.file = file = load_task(source, overrides)
        task = file.task.build("task", Task, TASKS, file.folder)  # type: ignore[type-abstract]
        chosen = file.agent.model_copy(update={"name": file.agent.name or task.usual_agent})
        agent = chosen.build("agent", Agent, AGENTS, file.folder)  # type: ignore[type-abstract]
        if file.tools and not agent.takes_tools:
            raise ConfigError(f"tools would have no effect, since the agent '{chosen.name}' calls none")
        usual = [Choice(name=name) for name in agent.usual_tools if all(name != own.name for own in file.tools)]
        tools = [choose_tools(choice, file.folder, file.generator.tool_timeout) for choice in (*usual, *file.tools)]
        # A user's agent or task may open the workspace by itself.
        built_in = ":" not in chosen.name + file.task.name
        if built_in and not agent.needs_workspace and not any(in_workspace for _, in_workspace in tools):
            if task.reads_workspace:
                raise ConfigError(
                    "the task grades what is in the workspace, and no tool works there; add bash or editor"
                )
            if file.sandbox != SandboxConfig():
                raise ConfigError("sandbox would have no effect: it is the workspace's, and no tool works there")
        limits = file.generator.model_copy(update={"max_turns": file.generator.max_turns or agent.usual_max_turns})
        task.require(file.sandbox)
        self.recipe = Recipe(agent, task, [make for make, _ in tools], limits, file.sandbox)
        self.dispatcher()

    def dispatcher(self) -> Dispatcher:
        return self.file.dispatcher.build("dispatcher", Dispatcher, DISPATCHERS, self.file.folder)  # type: ignore[type-abstract]

    def workers(self, *, usually: int) -> Workers | None:
        """The worker processes that the task file asks for, or the usual number if it does not say."""
        count = self.file.generator.worker_count(usually)
        return Workers(count, memory_gb=self.file.generator.env_memory_gb) if count else None

    @functools.cached_property
    def for_workers(self) -> bytes:
        """What a worker needs to build the task and the tools for itself."""
        return pickle.dumps(functools.partial(_in_worker, self.file))

    def rows(self, key: Literal["train_data", "val_data"]) -> list[Row]:
        """Reads the rows of `data.train_data` or `data.val_data`, and has the task check each one."""
        sources: Sequence[str] = getattr(self.file.data, key)
        read = [with_progress(self.unchecked_rows(source), f"checking {source}") for source in sources]
        return [self._checked(row) for rows in read for row in rows]

    def unchecked_rows(self, source: str) -> Sequence[Row]:
        if (records := self.recipe.task.read_source(source)) is None:
            return read_rows(source, self.columns)
        rows = [to_row(record, self.columns, origin) for origin, record in with_progress(records, f"reading {source}")]
        if not rows:
            raise DataError(f"{source} has no rows")
        return rows

    def row(self, record: Mapping[str, Any], origin: str) -> Row:
        return self._checked(to_row(dict(record), self.columns, origin))

    @property
    def columns(self) -> dict[str, str]:
        return {**self.recipe.task.usual_columns, **self.file.data.columns}

    def _checked(self, row: Row) -> Row:
        try:
            self.recipe.task.check(row)
        except Exception as error:
            raise DataError(f"{row.origin}: {describe(error)}") from error
        return row


def _in_worker(file: TaskFile) -> Callable[[], HostedRuntime]:
    return functools.partial(HostedRuntime, Plan(file).recipe)
