"""The task of answering a question by searching and reading pages."""

from functools import cached_property
from typing import Self

from pydantic import NonNegativeInt, model_validator

from skyrl_agent.config.section import Count, Location, Seconds, Several
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.answers import ShortAnswer
from skyrl_agent.tasks.base import Assignment
from skyrl_agent.tools.corpus import Corpus
from skyrl_agent.tools.fetching import Fetcher
from skyrl_agent.tools.web import CorpusSearch, PageReader
from skyrl_gym.data import Row
from skyrl_gym.sandbox import SessionSettings
from skyrl_gym.tools import SearchToolGroup
from skyrl_gym.tools.core import ToolGroup


class WebResearch(ShortAnswer):
    corpus: Location | None = None
    search_url: str | None = None  # of a retrieval server, which is then asked in place of the corpus
    topk: Count = 3
    snippet_characters: NonNegativeInt = 200
    page_characters: Count = 4000
    fetch: bool = False  # whether pages outside the corpus are fetched
    allow_private: Several[str] = ()  # `host` or `host:port`
    timeout: Seconds = 30.0

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.corpus is None and self.search_url is None:
            raise ValueError("give a corpus (a file of pages) or a search_url")
        if self.allow_private and not self.fetch:
            raise ValueError("allow_private would have no effect, since fetch is not set")
        return self

    @cached_property
    def _tools(self) -> list[ToolGroup]:
        corpus = Corpus(self.corpus) if self.corpus else None
        fetcher = Fetcher(self.allow_private, self.timeout) if self.fetch else None
        search = (
            CorpusSearch(corpus, self.topk, self.snippet_characters)
            if corpus and not self.search_url
            else SearchToolGroup(self.search_url, self.topk, self.timeout)
        )
        return [search, PageReader(corpus, fetcher, self.page_characters)] if corpus or fetcher else [search]

    def require(self, sandbox: SessionSettings) -> None:
        assert self._tools

    def set_up(self, runtime: Runtime, row: Row) -> Assignment:
        return Assignment(row.prompt, self._tools, self.instruction)
