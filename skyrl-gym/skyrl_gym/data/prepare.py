"""Writing a public data set as train.parquet and validation.parquet."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from skyrl_gym.data.progress import with_progress
from skyrl_gym.data.recipes import RECIPES, Recipe
from skyrl_gym.envs.registration import spec
from skyrl_gym.error import DataError
from skyrl_gym.records.names import fold
from skyrl_gym.records.parquet_file import FORMAT_KEY, FORMAT_VERSION
from skyrl_gym.records.sources import read_records

_GROUP_BYTES = 2**25
_MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))


def prepare(
    name: str, folder: Path, train: Sequence[str], validation: Sequence[str], env_config: Mapping[str, Any]
) -> Counter[str]:
    """Writes the data set `name` to `folder` as train.parquet and validation.parquet.

    Returns how many rows went to each split, and how many were left out for each reason. Without sources it reads the
    hub's. Without any for validation, a tenth of the prompts is held out.
    """
    if name not in RECIPES:
        raise DataError(f"unknown data set '{name}'; give one of {', '.join(RECIPES)}")
    recipe = RECIPES[name]
    if not train and not validation:
        train, validation = recipe.train, recipe.validation
    elif not train:
        raise DataError("a source for validation needs one for training too")
    counts: Counter[str] = Counter(train=0, validation=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _Writer(folder / "train.parquet") as training, _Writer(folder / "validation.parquet") as held_out:
            seen: dict[bytes, str] = {}
            for split, sources in (("validation", validation), ("train", train)):
                for row in _rows(name, recipe, sources, env_config, counts):
                    key = hashlib.sha256(json.dumps(row["prompt"], sort_keys=True).encode()).digest()
                    if key in seen:
                        counts["repeated" if seen[key] == split else "also in validation"] += 1
                        continue
                    seen[key] = split
                    place = split if validation or int.from_bytes(key) % 10 else "validation"
                    (training if place == "train" else held_out).add(row)
                    counts[place] += 1
            if empty := [split for split in ("train", "validation") if not counts[split]]:
                raise DataError(f"no row is left for {empty[0]}; give more rows, or a source for each split")
    except OSError as error:
        raise DataError(f"cannot write to {folder}: {error.strerror or error}") from None
    return counts


def _rows(
    name: str, recipe: Recipe, sources: Sequence[str], env_config: Mapping[str, Any], counts: Counter[str]
) -> Iterator[dict[str, Any]]:
    env = spec(recipe.env_class)
    settings = env.load().settings_class.read(env_config)  # type: ignore[attr-defined]
    for source in sources:
        for origin, record in with_progress(read_records(source, recipe.prompt_columns), f"reading {source}"):
            try:
                row = recipe.convert({fold(key): value for key, value in record.items()}, settings)
                if isinstance(row, str):
                    counts[row] += 1
                    continue
                if isinstance(row["prompt"], str):
                    row["prompt"] = [{"role": "user", "content": row["prompt"]}]
                env.load().read_truth(settings, row)  # type: ignore[attr-defined]
            except KeyError as error:
                raise DataError(f"{origin}: a row of {name} needs {error}; this has {list(record)}") from None
            except (DataError, TypeError, ValueError, AttributeError) as error:
                raise DataError(f"{origin}: not a row of {name}: {error}") from None
            yield {"data_source": name, "env_class": env.id, **row}


class _Writer:
    """Writes rows to a parquet file, which appears whole or not at all."""

    def __init__(self, path: Path) -> None:
        self._path, self._partial = path, path.with_name(f".{path.name}.{os.getpid()}")
        self._rows: list[dict[str, Any]] = []
        self._size = 0
        self._file: Any = None

    def __enter__(self) -> "_Writer":
        return self

    def add(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        self._size += len(repr(row))
        if self._size > _GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._file is None:
            schema = pa.Table.from_pylist(self._rows[:1]).schema
            schema = schema.set(schema.get_field_index("prompt"), pa.field("prompt", _MESSAGES))
            self._file = pq.ParquetWriter(self._partial, schema.with_metadata({FORMAT_KEY: FORMAT_VERSION}))
        self._file.write_table(pa.Table.from_pylist(self._rows, self._file.schema))
        self._rows, self._size = [], 0

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self._rows:
                self._flush()
            if self._file is not None:
                self._file.close()
            if kind is None:
                self._partial.replace(self._path)
        finally:
            self._partial.unlink(missing_ok=True)
