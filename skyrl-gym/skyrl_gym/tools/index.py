"""Searches a corpus with a BM25 index held in memory."""

import functools
import logging
import os
import re
import threading
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import bm25s
import numpy as np

from skyrl_gym.error import DataError
from skyrl_gym.records.names import fold
from skyrl_gym.records.sources import read_records

MAX_CORPUS_CHARACTERS = 2**30

_TEXT_COLUMNS = ("contents", "text", "content", "passage", "body")
_STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
_building = threading.Lock()

logging.getLogger("bm25s").setLevel(logging.WARNING)


class Index:
    def __init__(self, documents: Iterable[str]) -> None:
        self.documents = list(documents)
        self._vocabulary: dict[str, int] = {}
        ids = [
            [self._vocabulary.setdefault(word, len(self._vocabulary)) for word in _words(one)] for one in self.documents
        ]
        if not self._vocabulary:
            raise DataError("the corpus has no words")
        self._bm25 = bm25s.BM25()
        self._bm25.index((ids, dict(self._vocabulary)), show_progress=False)

    def search(self, query: str, count: int) -> list[str]:
        """The best documents that share a word with the query. Of equal ones, the earlier comes first."""
        ids = [self._vocabulary[word] for word in _words(query) if word in self._vocabulary]
        if not ids:
            return []
        scores = self._bm25.get_scores(ids)
        matches = np.flatnonzero(scores > 0)
        return [self.documents[position] for position in matches[np.argsort(-scores[matches], kind="stable")[:count]]]


def _words(text: str) -> list[str]:
    return [word for word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold()) if word not in _STOP_WORDS]


def corpus_index(source: str) -> Index:
    """Returns the search index of a corpus. It is built once in a process, and again if the file changes."""
    path = os.path.expanduser(source)
    with _building:
        return _corpus_index(source, os.stat(path).st_mtime_ns if os.path.exists(path) else None)


@functools.lru_cache(maxsize=4)
def _corpus_index(source: str, changed: int | None) -> Index:
    return Index(f"{title}\n{text}" if title else text for title, text, _ in read_corpus(source))


class Document(NamedTuple):
    title: str
    text: str
    url: str


def read_corpus(source: str) -> Iterator[Document]:
    """Reads the documents of a data source that has a column of text, and perhaps `title` and `url`."""
    size = 0
    for origin, written in read_records(source, _TEXT_COLUMNS):
        record = {fold(column): value for column, value in written.items()}
        text = next((record[column] for column in _TEXT_COLUMNS if isinstance(record.get(column), str)), None)
        if text is None:
            raise DataError(f"{origin}: a document needs text in one of the columns {list(_TEXT_COLUMNS)}")
        if (size := size + len(text)) > MAX_CORPUS_CHARACTERS:
            raise DataError(
                f"{source} has over {MAX_CORPUS_CHARACTERS} characters; use a retrieval server (search_url)"
            )
        title, url = (str(record.get(column) or "").strip() for column in ("title", "url"))
        yield Document(title, text, url)
