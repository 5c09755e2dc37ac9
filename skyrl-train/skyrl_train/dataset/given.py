"""Rows that a Python caller hands over in memory, and the names that a config has for such objects."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from skyrl_gym.data import Row, read_rows, to_row
from skyrl_gym.error import DataError
from skyrl_gym.pictures import stable_text
from skyrl_train.error import ConfigError

FROM_PYTHON = "<python"  # how the name of such an object starts


def name_of(function: Any) -> str:
    """What a function, a partial or a callable object is called in metrics."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def not_here(name: str) -> ConfigError:
    return ConfigError(f"'{name}' stands for an object that a Python call gave the run; give it again from Python")


class GivenRecords:
    """A `datasets.Dataset` or a list of dicts. It is read where it is, since a Dataset may not fit in memory."""

    def __init__(self, records: Any, name: str) -> None:
        if isinstance(records, Mapping):
            raise DataError(f"{name}= takes rows, and got a mapping of {list(records)[:8]}; give one split, or a list")
        if not hasattr(records, "__len__") or not hasattr(records, "__getitem__") or hasattr(records, "iloc"):
            raise DataError(f"{name}= takes a datasets.Dataset or a list of dicts, not a {type(records).__name__}")
        if not len(records):
            raise DataError(f"{name} has no rows")
        self._records, self.name = list(records) if isinstance(records, list) else records, name

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = self._records[index]
        if not isinstance(record, Mapping) or not all(isinstance(column, str) for column in record):
            raise DataError(f"{self.name}[{index}] must be a dict of named columns, not a {type(record).__name__}")
        return dict(record)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for index in range(len(self)):
            digest.update(json.dumps(self[index], default=stable_text, skipkeys=True).encode())
        return digest.hexdigest()[:12]


class _GivenRows(Sequence[Row]):
    def __init__(self, records: GivenRecords, columns: Mapping[str, str]) -> None:
        self._records, self._columns = records, columns

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        return to_row(self._records[index], self._columns, f"{self._records.name}[{index}]")


def read_source(name: str, columns: Mapping[str, str], objects: Mapping[str, Any]) -> Sequence[Row]:
    """The rows of a source, which may be among the `objects` that were given from Python."""
    if name in objects:
        return _GivenRows(objects[name], columns)
    if name.startswith(FROM_PYTHON):
        raise not_here(name)
    return read_rows(name, columns)
