"""Reads JSON and JSON Lines one record at a time, whichever of the two the file's name claims."""

import json
import re
import reprlib
from collections.abc import Collection, Iterator
from typing import IO, Any

from skyrl_gym.error import DataError
from skyrl_gym.records.names import MAX_RECORD_CHARACTERS, Records, fold

_CHUNK = 2**20
# Also a byte-order mark where two files were joined, and the end-of-file mark of old Windows tools.
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")


def json_records(file: IO[str], name: str, wanted: Collection[str]) -> Records:
    for number, (line, listed, value) in enumerate(_Values(file, name), 1):
        origin = f"{name}, row {number} (line {line})" if listed else f"{name}, line {line}"
        if not isinstance(value, dict):
            raise DataError(f"{origin}: a row must be an object with named columns, not {reprlib.repr(value)}")
        if number == 1 and not listed and (key := _key_of_rows(value, wanted)):
            yield from ((f"{name}, row {index} of '{key}'", row) for index, row in enumerate(value[key], 1))
        else:
            yield origin, value


def _key_of_rows(value: dict[str, Any], wanted: Collection[str]) -> str | None:
    """Finds the key that holds the rows in a file such as {"version": 2, "data": [...]}, or returns None."""
    if any(fold(key) in wanted for key in value):
        return None
    keys = [
        key
        for key, rows in value.items()
        if isinstance(rows, list)
        and rows
        and all(isinstance(row, dict) for row in rows)
        and any(fold(column) in wanted for column in rows[0])
    ]
    return keys[0] if len(keys) == 1 else None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if record[key] != value:
                raise ValueError(f"the key {reprlib.repr(key)} has two values")
    return record


class _Values:
    """Iterates over the values of a JSON file, or the items of its top-level list.

    For each it gives the line, whether it is in a list, and the value.
    """

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._position, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique)

    def __iter__(self) -> Iterator[tuple[int, bool, Any]]:
        listed = False
        while character := self._next_character():
            if character == ("]" if listed else "["):
                listed = not listed
                self._position += 1
            else:
                yield self._line, listed, self._value()
        if listed:
            raise DataError(f"{self._name}, line {self._line}: the file ends before its list does; is it cut short?")

    def _next_character(self) -> str:
        while True:
            self._move_to(_BETWEEN.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
                self._move_to(end)
                return value
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._position, error.pos)
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (may_go_on and self._read_more()):
                    start = f" (the row starts on line {self._line})" if line > self._line else ""
                    cause = f"{error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 20]!r}{start}"
                    raise DataError(f"{self._name}, line {line}: this is not JSON: {cause}") from None
            except (ValueError, RecursionError) as error:
                cause = "the row is nested too deeply" if isinstance(error, RecursionError) else str(error)
                raise DataError(f"{self._name}, line {self._line}: {cause}") from None

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        if held > MAX_RECORD_CHARACTERS:
            raise DataError(f"{self._name}, line {self._line}: the row has over {MAX_RECORD_CHARACTERS} characters")
        more = self._file.read(min(max(_CHUNK, held), MAX_RECORD_CHARACTERS + 1 - held))
        self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
