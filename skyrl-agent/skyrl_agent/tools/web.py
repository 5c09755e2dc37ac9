"""Searching for pages, and reading them a part at a time."""

import math

from pydantic import PositiveInt

from skyrl_agent.tools.corpus import Corpus, Page
from skyrl_agent.tools.fetching import Fetcher, Refusal
from skyrl_agent.tools.shell import shown
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool

MAX_QUERY_CHARACTERS = 2000


class CorpusSearch(ToolGroup):
    def __init__(self, corpus: Corpus, topk: int, snippet: int) -> None:
        super().__init__("CorpusSearch")
        self._corpus, self._topk, self._snippet = corpus, topk, snippet

    @tool
    def search(self, query: str) -> str:
        """Searches for pages, and gives the address and the start of each.

        Args:
            query: The words to look for.
        """
        pages = self._corpus.search(query[:MAX_QUERY_CHARACTERS], self._topk)
        return shown("\n\n".join(map(self._listed, pages)), 100_000) or "No results."

    def _listed(self, page: Page) -> str:
        lines = (page.address, page.title, " ".join(page.text[: self._snippet].split()))
        return "\n".join(filter(None, dict.fromkeys(lines)))


class PageReader(ToolGroup):
    def __init__(self, corpus: Corpus | None, fetcher: Fetcher | None, characters: int) -> None:
        super().__init__("PageReader")
        self._corpus, self._fetcher, self._characters = corpus, fetcher, characters

    @tool
    def read(self, address: str, part: PositiveInt = 1) -> str:
        """Gives the text of a page.

        Args:
            address: From a search result or a link.
            part: Of a long page.
        """
        try:
            text = self._text(address)
        except Refusal as refusal:
            return ToolFailure(shown(f"Error: {refusal}.", 1000))
        parts = max(1, math.ceil(len(text) / self._characters))
        if part > parts:
            return ToolFailure(f"Error: the last part of the page is {parts}.")
        excerpt = shown(text[(part - 1) * self._characters : part * self._characters], self._characters)
        return excerpt + (f"\n(part {part} of {parts})" if parts > 1 else "") or "(an empty page)"

    def _text(self, address: str) -> str:
        page = self._corpus.page(address) if self._corpus else None
        if self._fetcher is not None and (page is None or page.url.startswith(("http://", "https://"))):
            return self._fetcher.fetch(page.url if page else address)
        if page is None:
            raise Refusal("there is no such page; give an address from a search result")
        return page.text
