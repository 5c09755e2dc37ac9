"""The engine context, through which the engine reads requests and stores their answers."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import Session

from tx.checkpoints.state_file import STATE_FILE, decode_state
from tx.checkpoints.storage import Storage
from tx.error import TxError
from tx.settings import Settings
from tx.tinker.engine.link import Link
from tx.tinker.store import queue
from tx.tinker.store.database import Database
from tx.tinker.store.queue import Arrays, Work
from tx.training.state import TrainingState

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineContext:
    settings: Settings
    database: Database
    storage: Storage
    link: Link

    def tensors_of(self, work: Work) -> dict[str, np.ndarray]:
        with self.database.read() as session:
            return queue.tensors_of(session, work)

    def read_state(self, location: str, name: str) -> TrainingState:
        try:
            return decode_state(self.storage.read(location, STATE_FILE), name)
        except FileNotFoundError as error:
            raise TxError(f"the files of {name} are gone") from error

    @contextlib.contextmanager
    def answering(
        self, work: Work, result: dict[str, Any], tensors: Arrays | None = None, *, close: bool = True
    ) -> Iterator[Session]:
        """Answers a request in one transaction with the block's changes: both are committed, or neither is."""
        with self.database.write() as session:
            yield session
            first = queue.answer(session, work, result, tensors or {}, close=close)
        if first:
            self._report(work, result, tensors or {})

    def answer(self, work: Work, result: dict[str, Any], tensors: Arrays | None = None, *, close: bool = True) -> None:
        with self.answering(work, result, tensors, close=close):
            pass

    def fail(self, work: Work, error: Exception) -> None:
        result = self.failure(work, error)
        with self.database.write() as session:
            first = queue.fail(session, work, result)
        if first:
            self._report(work, result, {})

    @staticmethod
    def failure(work: Work, error: Exception) -> dict[str, Any]:
        """Returns the answer that tells a client of `error`."""
        if isinstance(error, SQLAlchemyError):
            raise error  # whether it was committed is unknown; a new engine will read the truth
        if isinstance(error, TxError):
            return {"error": str(error), "category": "user"}
        logger.error("%s of %s failed", work.kind, work.owner, exc_info=error)
        reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error)[:300]
        return {
            "error": f"the server could not run {work.kind}: {type(error).__name__}: {reason}",
            "category": "server",
        }

    def _report(self, work: Work, result: dict[str, Any], tensors: Arrays) -> None:
        """Tells the API process of an answer, for the client that waits and for the metrics."""
        tokens = {work.kind: int(tensors["lengths"].sum())} if tensors else {}
        tokens |= {"prompt": result["prompt_tokens"]} if "prompt_tokens" in result else {}
        outcome = f"{result['category']}_error" if "error" in result else "ok"
        facts = {name: getattr(work, name) for name in ("id", "tenant", "base_model", "kind", "created")}
        self.link.send(answered=facts | {"outcome": outcome, "tokens": tokens})
