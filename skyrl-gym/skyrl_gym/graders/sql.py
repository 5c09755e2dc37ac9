"""Grades SQL queries by comparing the rows that they return."""

import functools
import os
import re
from collections import Counter
from typing import Any, Literal

from skyrl_gym.error import DataError
from skyrl_gym.sandbox.sqlite import run_query

__all__ = ["sql_match"]

MAX_ROWS = 1_000_000

_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?(?:\*/|$)|[()]|\w+""", re.DOTALL)


def sql_match(
    database: str | os.PathLike[str],
    query: str,
    gold: str,
    *,
    compare: Literal["exact", "set"] = "exact",
    timeout: float = 30.0,
) -> bool:
    """Whether the query returns the same rows as the gold query.

    Each row must occur as often, and in the same order if the gold query orders them. `compare="set"` is BIRD's
    official rule, which ignores order and repeats.
    """
    expected = gold_rows(database, gold, timeout=timeout)
    result = run_query(database, query, timeout=timeout, max_rows=MAX_ROWS if compare == "set" else len(expected))
    if result.error is not None or result.cut:
        return False
    rows = _comparable(result.rows)
    if compare == "set":
        return set(rows) == set(expected)
    return rows == expected if _is_ordered(gold) else Counter(rows) == Counter(expected)


def gold_rows(database: str | os.PathLike[str], gold: str, *, timeout: float = 30.0) -> tuple[tuple[Any, ...], ...]:
    """The rows of a gold query, or a `DataError` if it does not run."""
    changed = os.path.getmtime(database) if os.path.exists(database) else None
    return _gold_rows(os.path.abspath(database), changed, gold, timeout)


@functools.lru_cache(maxsize=32)
def _gold_rows(database: str, changed: float | None, gold: str, timeout: float) -> tuple[tuple[Any, ...], ...]:
    result = run_query(database, gold, timeout=timeout, max_rows=MAX_ROWS)
    if result.error is not None or result.cut:
        raise DataError(f"the gold query fails: {result.error or f'it returns more than {MAX_ROWS} rows or 64 MiB'}")
    return _comparable(result.rows)


def _comparable(rows: list[list[Any]]) -> tuple[tuple[Any, ...], ...]:
    def comparable(value: Any) -> Any:
        if isinstance(value, float) and not value.is_integer():
            return float(f"{value:.12g}")  # a sum's last digits depend on the order of its terms
        return tuple(value) if isinstance(value, list) else value

    return tuple(tuple(map(comparable, row)) for row in rows)


def _is_ordered(sql: str) -> bool:
    """Whether the query has an ORDER BY of its own, and not just in a subquery, a window, a string or a comment."""
    depth = 0
    for token in _TOKEN.findall(sql):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if depth == 0 and token.lower() == "order":
            return True
    return False
