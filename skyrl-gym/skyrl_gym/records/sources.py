"""Finding the reader for a source."""

import zlib
from collections.abc import Collection
from pathlib import Path

from skyrl_gym.error import DataError
from skyrl_gym.records.csv_file import csv_records, structured
from skyrl_gym.records.decoding import open_bytes, open_text
from skyrl_gym.records.hub import HUB_FILE, HUB_NAME, hub_file, hub_records
from skyrl_gym.records.json_file import json_records
from skyrl_gym.records.names import Records, fold

_TABLES = {".csv", ".tsv"}
_JSON = {".json", ".jsonl", ".ndjson"}
_FILES = {*_TABLES, *_JSON, ".parquet", ".txt", ".gz", ".xlsx"}
_OBJECT_COLUMNS = {"reward_spec", "reward_model", "extra_info"}
_LIST_COLUMNS = {"golden_answers"}


def read_records(source: str, wanted: Collection[str], answers: Collection[str] = ()) -> Records:
    """The records of a file or a hub data set.

    A table's header is the line with one of the `wanted` columns. `answers` are columns whose numbers are graded.
    """
    path = hub_file(source) if HUB_FILE.fullmatch(source) else Path(source).expanduser()
    try:
        if path.is_file():
            yield from _file(path, source, {fold(one) for one in wanted}, {fold(one) for one in answers})
        elif path.is_dir():
            raise DataError(f"{source} is a folder; name the files in it")
        elif HUB_NAME.fullmatch(source) and path.suffix.lower() not in _FILES and not Path(path.parts[0]).exists():
            yield from hub_records(source)
        else:
            raise DataError(f"there is no file {source}")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise DataError(f"cannot read {source}: {getattr(error, 'strerror', None) or error}") from None


def _file(path: Path, name: str, wanted: set[str], answers: set[str]) -> Records:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    with open_bytes(path) as raw:
        magic = raw.read(42)
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{name} is a workbook or an archive; save it as CSV, or unpack it")
    if magic.startswith(b"version https://git-lfs"):
        raise DataError(f"{name} is a Git LFS pointer and not the data; run git lfs pull")
    if magic.startswith(b"PAR1") or suffix == ".parquet":
        from skyrl_gym.records.parquet_file import parquet_records  # pyarrow is slow to import

        yield from parquet_records(path, name)
        return
    with open_text(path, name) as file:
        is_json = suffix in _JSON or suffix not in _TABLES and file.read(4096).lstrip().startswith(("{", "["))
        file.seek(0)
        if is_json:
            yield from json_records(file, name, wanted)
            return
        for origin, record in csv_records(file, name, wanted, answers):
            yield origin, _with_structure(record, wanted)


def _with_structure(record: dict, wanted: set[str]) -> dict:
    """Restores the nested values in a record from a table.

    A table has no nesting, so they come as JSON in a cell, or as columns such as `reward_spec.ground_truth`.
    """
    nested: dict = {}
    for column, cell in record.items():
        head, dot, inner = column.partition(".")
        if dot and fold(head) in _OBJECT_COLUMNS and head not in record:
            nested.setdefault(head, {})[inner] = cell
        elif fold(column) in _OBJECT_COLUMNS | _LIST_COLUMNS:
            nested[column] = structured(cell)
        elif fold(column) in wanted:
            messages = structured(cell)
            is_chat = isinstance(messages, list) and all(
                isinstance(one, dict) and "role" in map(fold, one) for one in messages
            )
            nested[column] = messages if is_chat else cell
        else:
            nested[column] = cell
    return nested
