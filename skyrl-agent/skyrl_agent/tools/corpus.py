"""A local collection of pages, loaded from a file, that an agent can search and read."""

from dataclasses import dataclass

from skyrl_gym.error import DataError
from skyrl_gym.tools import Index, read_corpus


@dataclass(frozen=True)
class Page:
    address: str  # its URL, or else its title or number
    title: str
    text: str
    url: str


class Corpus:
    def __init__(self, source: str) -> None:
        self._by_words: dict[str, Page] = {}
        self._by_address: dict[str, Page] = {}
        for number, (title, text, url) in enumerate(read_corpus(source), 1):
            address = url or title or f"page {number}"
            if _folded(address) in self._by_address:  # passages of one article
                address = f"{address} ({number})"
            self._by_address[_folded(address)] = page = Page(address, title, text, url)
            self._by_words.setdefault(f"{title}\n{text}", page)
        if not self._by_words:
            raise DataError(f"{source} has no pages")
        for page in list(self._by_address.values()):
            self._by_address.setdefault(_folded(page.title), page)
        self._index = Index(self._by_words)

    def search(self, query: str, count: int) -> list[Page]:
        return [self._by_words[words] for words in self._index.search(query, count)]

    def page(self, address: str) -> Page | None:
        return self._by_address.get(_folded(address)) if address.strip() else None


def _folded(address: str) -> str:
    return address.strip().rstrip("/").casefold()
