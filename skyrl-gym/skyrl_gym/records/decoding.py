"""Opening a text file whose encoding nobody wrote down."""

import codecs
import gzip
import io
import logging
import re
from pathlib import Path
from typing import IO

from skyrl_gym.error import DataError

logger = logging.getLogger(__name__)

_CHUNK = 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Western text has an accented letter here and there. Whole words of them are Cyrillic, Greek or Asian text, bytes
# that Windows-1252 lacks are another code page, and a valid UTF-8 sequence means that the file mixes the two.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{3}|[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}"
)


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if compressed else path.open("rb")  # type: ignore[return-value]


def open_text(path: Path, name: str) -> io.TextIOWrapper:
    """Opens a text file, and detects its encoding. Every kind of line end reads as a line feed."""
    encoding = _encoding(path, name)
    return io.TextIOWrapper(open_bytes(path), encoding)


def _encoding(path: Path, name: str) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    if (line := _first_line_not_utf8(path)) is None:
        return "utf-8-sig"
    with open_bytes(path) as file:
        chunks = iter(lambda: file.read(_CHUNK), b"")
        if head.startswith(codecs.BOM_UTF8) or any(_NOT_WESTERN.search(chunk) for chunk in chunks):
            raise DataError(f"{name}, line {line}: this is not UTF-8; save the file as UTF-8")
    logger.warning("%s, line %d is not UTF-8, so the file is read as Windows-1252 (Western European)", name, line)
    return "cp1252"


def _first_line_not_utf8(path: Path) -> int | None:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    with open_bytes(path) as file:
        try:
            while chunk := file.read(_CHUNK):
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object.count(b"\n", 0, error.start)
    return None
