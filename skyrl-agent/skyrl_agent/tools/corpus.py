"""Pages in a file, to search and to read."""

from dataclasses import dataclass

from skyrl_gym.error import DataError
from skyrl_gym.records import fold, read_records
from skyrl_gym.tools import Index

MAX_CHARACTERS = 2**30
_TEXT_COLUMNS = ("contents", "text", "content", "passage", "body")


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
        size = 0
        for number, (origin, written) in enumerate(read_records(source, _TEXT_COLUMNS), 1):
            record = {fold(column): value for column, value in written.items()}
            text = next((record[name] for name in _TEXT_COLUMNS if isinstance(record.get(name), str)), None)
            if text is None:
                raise DataError(f"{origin}: a page needs text in one of the columns {list(_TEXT_COLUMNS)}")
            if (size := size + len(text)) > MAX_CHARACTERS:
                raise DataError(f"{source} has over {MAX_CHARACTERS} characters; use a retrieval server (search_url)")
            title, url = (str(record.get(name) or "").strip() for name in ("title", "url"))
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
