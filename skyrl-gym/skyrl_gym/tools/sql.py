"""A tool that lets the model query a SQLite database."""

import os
import re
from pathlib import Path

from skyrl_gym.error import DataError
from skyrl_gym.sandbox.sqlite import run_query
from skyrl_gym.tools.clipping import clip
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool

MAX_ROWS = 50
MAX_SECONDS = 60.0


def database_file(folder: str | os.PathLike[str], db_id: object) -> Path:
    if not isinstance(db_id, str) or not re.fullmatch(r"[^./\\\0][^/\\\0]{0,200}", db_id):
        raise DataError(f"db_id must be the name of a database, not {db_id!r:.100}")
    return Path(folder).expanduser() / db_id / f"{db_id}.sqlite"


def show_query(database: Path, sql: str, timeout: float) -> str:
    """Runs a query, and returns its first rows as a table for the model, or the error."""
    result = run_query(database, sql, timeout=timeout, max_rows=MAX_ROWS)
    if result.error is not None:
        return ToolFailure(f"Error: {result.error}")

    def cell(value: object) -> str:
        return "NULL" if value is None else clip(f"x'{value[0]}'" if isinstance(value, list) else str(value), 500)

    table = clip("\n".join(" | ".join(map(cell, row)) for row in [result.columns, *result.rows]))
    return table + (
        f"\n(only the first {len(result.rows)} rows)" if result.cut else "" if result.rows else "\n(no rows)"
    )


class SQLCodeExecutorToolGroup(ToolGroup):
    """Gives the model a `sql` tool for read-only queries on `<db_file_path>/<db_id>/<db_id>.sqlite`."""

    def __init__(self, db_file_path: str | os.PathLike[str]) -> None:
        super().__init__("SQLCodeExecutorToolGroup")
        self.db_path = db_file_path

    @tool
    def sql(self, db_id: str, sql: str | None, turns_left: int | None = None, timeout: float = 5.0) -> str:
        """Runs one read-only SQLite query and returns its first rows.

        Args:
            db_id: The name of the database.
            sql: The query.
            turns_left: A count to repeat after the result.
            timeout: Seconds, at most 60.
        """
        try:
            database = database_file(self.db_path, db_id)
        except DataError as error:
            result: str = ToolFailure(f"Error: {error}")
        else:
            known = database.is_file() or not Path(self.db_path).expanduser().is_dir()  # no folder: the user's fault
            seconds = timeout if 0 < timeout < MAX_SECONDS else MAX_SECONDS
            result = show_query(database, sql or "", seconds) if known else ToolFailure(f"Error: no database {db_id}")
        reminder = "" if turns_left is None else f"\n{turns_reminder(turns_left)}"
        return type(result)(f"<observation>{result}{reminder}</observation>")


def turns_reminder(turns_left: int) -> str:
    return f"<reminder>You have {turns_left} turns left to complete the task.</reminder>"
