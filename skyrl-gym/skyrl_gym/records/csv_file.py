"""Reads CSV and similar tables, as spreadsheets save them. Every cell stays text: 007 is not 7."""

import csv
import itertools
import json
import logging
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from skyrl_gym.error import DataError
from skyrl_gym.records.names import MAX_RECORD_CHARACTERS, Records, fold

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines
_MAX_HEADER_CHARACTERS = 100_000
_TOTALS = ("total", "total:", "totals", "grand_total")
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d\d?")
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_ANSWER_COLUMNS = ("answer", "ground_truth", "reward_spec.ground_truth", "reward_model.ground_truth")


@dataclass
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def padded(self) -> bool:
        """Whether the writer put spaces around every cell, which are then no part of the values."""
        return len(self.cells) > 1 and all(cell != cell.strip() for cell in self.cells[1:] if cell)


def csv_records(file: IO[str], name: str, wanted: Collection[str], answers: Collection[str]) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _lines(file, name)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    header = _find_header(head, name, wanted)
    rows = _rows(itertools.chain(head[header.line - 1 :], lines), name, header)
    names = [cell.strip() for cell in next(rows)[1]]
    if repeated := [one for one in names if one and names.count(one) > 1]:
        raise DataError(f"{name}, line {header.line}: two columns are called '{repeated[0]}'; rename one")
    numeric = [one for one in names if fold(one) in (*_ANSWER_COLUMNS, *answers)]
    prompts, numbers = [one for one in names if fold(one) in wanted], _Numbers(header.delimiter)
    width = max(index for index, one in enumerate(names, 1) if one)
    for line, cells in rows:
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or stripped == names:  # a header again, where files were joined
            continue
        if any(stripped[width:]):
            raise DataError(
                f"{name}, line {line}: the row has more cells than the header's {width}; "
                f"put quotes around a cell that holds {header.delimiter!r}"
            )
        values = stripped if header.padded else cells
        record = {key: value or None for key, value in itertools.zip_longest(names, values) if key}
        if any(fold((record[column] or "")[:20]) in _TOTALS for column in prompts):
            logger.warning("%s, line %d is a row of totals, and is left out", name, line)
            continue
        numbers.check(f"{name}, line {line}", [record[column] or "" for column in numeric])
        yield f"{name}, line {line}", record


class _Numbers:
    """Checks a table's answers for numbers that can be read in two ways.

    It refuses 1.250 and 1,250 in a file that may have the comma for its decimal mark, and the point for thousands.
    """

    def __init__(self, delimiter: str) -> None:
        self._sign = "semicolons" if delimiter == ";" else ""
        self._ambiguous: tuple[str, str] | None = None

    def check(self, origin: str, cells: list[str]) -> None:
        for cell in map(str.strip, cells):
            if _AMBIGUOUS.fullmatch(cell):
                self._ambiguous = self._ambiguous or (origin, cell)
            elif _DECIMAL_COMMA.fullmatch(cell):
                self._sign = self._sign or f"numbers such as {cell}"
        if self._sign and self._ambiguous:
            origin, cell = self._ambiguous
            raise DataError(
                f"{origin}: in a file with {self._sign}, {cell} may be thousands or a decimal; "
                f"write {re.sub('[.,]', '', cell)} or {cell.replace(',', '.')}0"
            )


def _lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise DataError(f"{name}, line {number}: the row has over {MAX_RECORD_CHARACTERS} characters")
        yield line.removeprefix("\ufeff").removesuffix("\x1a")


def _find_header(head: list[str], name: str, wanted: Collection[str]) -> _Header:
    """Finds the table's header, which is the first line that has a wanted column.

    A title such as "Question" is passed over if a wider line follows.
    """
    found = []
    for number, line in enumerate(head, 1):
        for delimiter in _DELIMITERS if len(line) < _MAX_HEADER_CHARACTERS else ():
            cells = next(csv.reader([line], delimiter=delimiter), [])
            if any(fold(cell.strip().strip('"')) in wanted for cell in cells):
                found.append(_Header(number, delimiter, cells))
    if not found:
        first = next(line for line in head if line.strip()).strip()
        raise DataError(
            f"{name}: none of the first {_HEADER_WITHIN} lines is a header with one of the columns {sorted(wanted)}; "
            f"add one, or map the columns. The file starts with {first[:100]!r}"
        )
    return next((one for one in found if sum(bool(cell.strip()) for cell in one.cells) > 1), found[0])


def _rows(lines: Iterable[str], name: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    line = header.line
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f'{name}, line {line}: {error}; a cell in quotes must end with one, and a quote inside it is written ""'
        ) from None


def structured(cell: Any) -> Any:
    """The list or object that a cell spells in JSON, or as pandas prints it. Any other cell stays as it is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(_PYTHON_TOKEN.sub(_as_json, cell))
    except (ValueError, RecursionError):
        return cell


_PYTHON_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|\b(?:None|True|False)\b|\}\s++(?=\{)""")


def _as_json(token: re.Match[str]) -> str:
    text = token[0]
    if text[0] not in "'\"":
        return {"None": "null", "True": "true", "False": "false"}.get(text, "},")  # NumPy prints no commas
    if len(text) < 2 or text[-1] != text[0]:
        raise ValueError(f"{reprlib.repr(text)} does not end")
    return json.dumps(text[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape"))
