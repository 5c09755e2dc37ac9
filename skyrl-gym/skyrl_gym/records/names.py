"""What the readers of every format share: the type of records, a size limit, and how column names are matched."""

from collections.abc import Iterator
from typing import Any

type Records = Iterator[tuple[str, dict[str, Any]]]
"""Each record with its origin, such as "train.jsonl, line 7"."""

MAX_RECORD_CHARACTERS = 2**28  # LiveCodeBench has rows of tens of megabytes


def fold(name: str) -> str:
    """Normalizes a column's name, so that letter case, and spaces or hyphens for underscores, do not matter."""
    return "_".join(name.casefold().replace("-", " ").replace("\u200b", "").replace("\ufeff", "").split())
