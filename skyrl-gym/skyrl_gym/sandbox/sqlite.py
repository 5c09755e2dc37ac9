"""Running a model's SQL: read-only, with limits on time, rows and size."""

import contextlib
import os
import sqlite3
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skyrl_gym.error import DataError
from skyrl_gym.sandbox.workers import WorkerPool, WorkerTimeout

MAX_QUERY_BYTES = 100_000
MAX_VALUE_BYTES = 2**24
MAX_RESULT_BYTES = 2**26

_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_SCHEMA_PRAGMAS = {"table_info", "table_xinfo", "table_list", "foreign_key_list", "index_list", "index_info"}
_workers = WorkerPool(f"{__name__}:_execute")


@dataclass(frozen=True)
class QueryResult:
    columns: list[str] = field(default_factory=list)
    rows: list[list[Any]] = field(default_factory=list)  # a blob is [its hex]
    cut: bool = False  # there were more rows
    error: str | None = None


def run_query(database: str | os.PathLike[str], sql: str, *, timeout: float, max_rows: int) -> QueryResult:
    """Runs a read-only query in a worker process, with limits on its time and rows.

    A fault in the query is reported in the result. A fault in the database raises `DataError`.
    """
    path = Path(database).expanduser().absolute()
    if not path.is_file():
        raise DataError(f"there is no database {path}")
    if len(sql) > MAX_QUERY_BYTES:
        return QueryResult(error=f"the query is longer than {MAX_QUERY_BYTES} characters")
    try:
        # SQLite stops itself between steps. The worker is killed for a single step that is too long.
        result = _workers.call(path.as_uri(), sql, timeout, max_rows, timeout=timeout + 1)
    except WorkerTimeout:
        return QueryResult(error=_too_slow(timeout))
    if isinstance(result, str):
        raise DataError(f"cannot read the database {path}: {result}")
    return QueryResult(**result)


def _too_slow(timeout: float) -> str:
    return f"the query did not finish within {timeout:g} s"


def _authorize(action: int, first: str | None, *_: str | None) -> int:
    allowed = action in _READS or action == sqlite3.SQLITE_PRAGMA and str(first).lower() in _SCHEMA_PRAGMAS
    # SQLite asks this of itself to set up json_each and its like. The file is read-only all the same.
    allowed = allowed or action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _execute(uri: str, sql: str, timeout: float, max_rows: int) -> dict[str, Any] | str:
    with contextlib.ExitStack() as stack:
        try:
            connection = sqlite3.connect(f"{uri}?mode=ro", uri=True, isolation_level=None)
            stack.callback(connection.close)
            connection.execute("select count(*) from sqlite_master").fetchall()
        except sqlite3.Error as error:
            return str(error)
        connection.execute("pragma temp_store = memory")  # so that the limit on memory also bounds sorting
        connection.text_factory = lambda raw: raw.decode(errors="replace")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        connection.set_authorizer(_authorize)
        deadline = time.monotonic() + timeout
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        try:
            return _fetch(connection.execute(sql), max_rows)
        except MemoryError:
            return {"error": "the query needs too much memory"}
        except (sqlite3.Error, ValueError) as error:
            name = getattr(error, "sqlite_errorname", None)
            known = {"SQLITE_INTERRUPT": _too_slow(timeout), "SQLITE_AUTH": "not allowed: the database is read-only"}
            return {"error": known.get(str(name), str(error)[:500])}


def _fetch(cursor: sqlite3.Cursor, max_rows: int) -> dict[str, Any]:
    if cursor.description is None:
        return {"error": "this is not a query"}
    rows: list[list[Any]] = []
    size, cut = 0, False
    for row in cursor:
        size += sum(len(value) + 8 if isinstance(value, str | bytes) else 8 for value in row)
        if cut := len(rows) == max_rows or size > MAX_RESULT_BYTES:
            break
        rows.append([[value.hex()] if isinstance(value, bytes) else value for value in row])
    return {"columns": [column[0] for column in cursor.description], "rows": rows, "cut": cut}
