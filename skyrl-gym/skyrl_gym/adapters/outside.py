"""Supports outside environments that make their own tasks: imports their package, and gives each row a seed."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from skyrl_gym.envs.generated import DEFAULT_COUNTS
from skyrl_gym.error import ConfigError, DataError

_FIRST_SEED = {"train": 0, "validation": 10**7}  # a source has fewer than ten million rows


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ConfigError(f"install the package '{module.partition('.')[0]}' (skyrl-gym's extra '{extra}')") from None


def seeded_rows(split: str, count: int | None, prompt: str) -> Iterator[dict[str, Any]]:
    for number in range(count or DEFAULT_COUNTS[split]):
        yield {"prompt": [{"role": "system", "content": prompt}], "seed": _FIRST_SEED[split] + number}


def read_seed(extras: Mapping[str, Any]) -> int | None:
    seed = extras.get("seed")
    if seed is not None and not str(seed).isdecimal():
        raise DataError(f"seed must be a whole number from 0 up, not {seed!r:.100}")
    return None if seed is None else int(seed)
