"""Drawing tasks for environments that generate their own data."""

import hashlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from skyrl_gym.error import DataError

DEFAULT_COUNTS = {"train": 2000, "validation": 200}
_PATIENCE = 20_000  # draws without a new row, after which there are taken to be no more


def draw[Task](tasks: Sequence[Task], split: str, count: int | None) -> Iterator[tuple[Task, random.Random]]:
    """Draws distinct tasks for a split, each with a seeded random generator for its details.

    A smaller count gives a prefix of a larger one. One fixed shuffle gives a tenth of the tasks to validation and the
    rest to training, so the two share none.
    """
    order = list(range(len(tasks)))
    random.Random(0).shuffle(order)
    held_out = len(order) // 10
    order = order[:held_out] if split == "validation" else order[held_out:]
    if count is not None and count > len(order):
        raise DataError(f"there are only {len(order)} distinct {split} rows, not {count}")
    for index in order[: count or DEFAULT_COUNTS[split]]:
        yield tasks[index], random.Random(index)


def invent(
    make: Callable[[random.Random], tuple[str, dict[str, Any]]], split: str, count: int | None
) -> Iterator[dict[str, Any]]:
    """Generates distinct rows for a split, where the tasks are too many to list.

    `make` gives a key and a row, and the key's hash decides the row's split. A smaller count gives a prefix of a larger
    one.
    """
    rng, wanted, misses = random.Random(split), count or DEFAULT_COUNTS[split], 0
    seen: set[bytes] = set()
    while len(seen) < wanted and misses < _PATIENCE:
        key, row = make(rng)
        digest = hashlib.blake2b(repr(row).encode(), digest_size=12).digest()
        if is_held_out(key) != (split == "validation") or digest in seen:
            misses += 1
            continue
        seen.add(digest)
        misses = 0
        yield row
    if count is not None and len(seen) < count:
        raise DataError(f"there are only {len(seen)} distinct {split} rows, not {count}")


def is_held_out(key: str) -> bool:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) % 10 == 0


def task(prompt: Any, truth: Any, **columns: Any) -> dict[str, Any]:
    return {"prompt": prompt, "reward_spec": {"method": "rule", "ground_truth": truth}, **columns}
