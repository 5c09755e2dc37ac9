"""An environment in which the model answers questions about a SQLite database with a query."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import PositiveFloat

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ground_truth
from skyrl_gym.envs.task_env import finish, unusable_truth
from skyrl_gym.envs.tool_env import ToolEnv, ToolSettings
from skyrl_gym.error import DataError
from skyrl_gym.graders.sql import gold_rows, sql_match
from skyrl_gym.tags import last_fenced
from skyrl_gym.tools.core import ToolGroup, tool
from skyrl_gym.tools.sql import database_file, show_query, turns_reminder

_FOLDERS = {"spider": "spider/database", "bird": "bird/train/train_databases", "synsql": "SynSQL-2.5M/databases"}


class Text2SQLSettings(ToolSettings):
    db_path: str
    compare: Literal["exact", "set"] = "exact"
    allow_empty_gold: bool = False
    timeout: PositiveFloat = 30.0  # seconds, for the gold query and for the solution
    tool_timeout: PositiveFloat = 5.0


class _Task(NamedTuple):
    database: Path
    gold: str


def database_path(db_path: str, extras: Mapping[str, Any]) -> Path:
    data = extras.get("data")
    if data is not None and (not isinstance(data, str) or data not in _FOLDERS):
        raise DataError(f"the column 'data' must be one of {', '.join(_FOLDERS)}, or absent; not {data!r:.100}")
    return database_file(Path(db_path, _FOLDERS[data] if data else ""), extras.get("db_id"))


class _Database(ToolGroup):
    def __init__(self, database: Path, timeout: float) -> None:
        super().__init__("database")
        self._database, self._timeout = database, timeout

    @tool
    def sql(self, query: str) -> str:
        """Runs one read-only SQLite query and returns its first rows.

        Args:
            query: The query.
        """
        return show_query(self._database, last_fenced(query) or query, self._timeout)


class Text2SQLEnv(ToolEnv):
    """A question about a database: `<think>` and `<sql>` to look, then `<think>` and `<solution>`."""

    settings_class = Text2SQLSettings
    answer_tag, result_tag = "solution", "observation"
    how_to_call = "To look into the database, write <sql>your query</sql> and wait for the result."
    how_to_answer = (
        "Start every reply with your reasoning in <think></think>. "
        "Give the SQLite query that answers the question as <solution>your query</solution>."
    )
    unanswered_reward = -1.0
    well_formed = True

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> _Task:
        gold = ground_truth(extras)
        if not isinstance(gold, str):
            raise unusable_truth(gold, "a SQL query")
        database = database_path(settings.db_path, extras)
        if not gold_rows(database, gold, timeout=settings.timeout) and not settings.allow_empty_gold:
            raise DataError(
                "the gold query returns no rows, so any query that finds nothing would score; "
                "drop the row, or set allow_empty_gold"
            )
        return _Task(database, gold)

    @classmethod
    def make_tools(cls, settings: Any, truth: Any) -> list[ToolGroup]:
        return [_Database(truth.database, settings.tool_timeout)]

    def step(self, action: str) -> BaseTextEnvStepOutput:
        self.well_formed &= "</think>" in action
        return super().step(action)

    def grade(self, answer: str) -> BaseTextEnvStepOutput:
        if not self.well_formed or not answer:
            return finish(False, -1.0)
        (database, gold), settings = self.truth, self.settings
        query = last_fenced(answer) or answer
        return finish(sql_match(database, query, gold, compare=settings.compare, timeout=settings.timeout))

    def reminder(self) -> str:
        return f"\n{turns_reminder(self.max_turns - self.turns)}"

    def reference_actions(self) -> list[str]:
        return [f"<think>This is the gold query.</think><solution>{self.truth.gold}</solution>"]
