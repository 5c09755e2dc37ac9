"""Searching the user's corpus, or asking a retrieval server."""

import logging
import os

from skyrl_gym.endpoint import check_url, post_json
from skyrl_gym.error import ConfigError, ServerError
from skyrl_gym.tools.clipping import clip
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool
from skyrl_gym.tools.index import Index, corpus_index

logger = logging.getLogger(__name__)

MAX_QUERY_CHARACTERS = 2000


class SearchToolGroup(ToolGroup):
    """Gives the model a `search` tool.

    Give it a `corpus` (a data source with a column `text` or `contents`), or the `search_url` of a server.
    """

    def __init__(
        self,
        search_url: str | None = None,
        topk: int = 3,
        timeout: float = 30,
        log_requests: bool = True,
        *,
        corpus: str | os.PathLike[str] | Index | None = None,
    ) -> None:
        super().__init__("SearchToolGroup")
        if (search_url is None) == (corpus is None):
            raise ConfigError(
                "search needs one of the settings 'corpus' (a file of documents) and 'search_url', not both"
            )
        if search_url is not None:
            check_url(search_url)
        self.search_url, self.topk, self.timeout, self.log_requests = search_url, topk, timeout, log_requests
        self._index = corpus if isinstance(corpus, Index | None) else corpus_index(os.fspath(corpus))

    @tool
    def search(self, query: str) -> str:
        """Searches the documents and returns the best matches.

        Args:
            query: The words to look for.
        """
        if not query or not query.strip() or len(query) > MAX_QUERY_CHARACTERS:
            return ToolFailure(f"Error: a query has 1 to {MAX_QUERY_CHARACTERS} characters.")
        if self.log_requests:
            logger.debug("search: %r", query)
        documents = self._ask_server(query.strip()) if self._index is None else self._index.search(query, self.topk)
        listed = [f"Doc {number}: {clip(text.strip())}" for number, text in enumerate(documents[: self.topk], 1)]
        return "\n".join(listed) or "No results."

    def _ask_server(self, query: str) -> list[str]:
        body = {"query": query, "topk": self.topk, "return_scores": True}
        answer = post_json(str(self.search_url), body, timeout=self.timeout)
        try:
            return [str.strip(hit["document"]["contents"]) for hits in answer["result"] for hit in hits]
        except (KeyError, TypeError):
            raise ServerError("the retrieval server's answer has no result[][].document.contents") from None
