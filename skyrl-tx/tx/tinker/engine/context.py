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
            queue.answer(session, work, result, tensors or {}, close=close)
        self.link.send(answered=work.id)

    def answer(self, work: Work, result: dict[str, Any], tensors: Arrays | None = None, *, close: bool = True) -> None:
        with self.answering(work, result, tensors, close=close):
            pass

    def fail(self, work: Work, error: Exception) -> None:
        if isinstance(error, SQLAlchemyError):
            raise error  # whether it was committed is unknown; a new engine will read the truth
        if isinstance(error, TxError):
            message, category = str(error), "user"
        else:
            logger.error("%s of %s failed", work.kind, work.owner, exc_info=error)
            reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error)[:300]
            message, category = f"the server could not run {work.kind}: {type(error).__name__}: {reason}", "server"
        with self.database.write() as session:
            queue.fail(session, work, message, category)
        self.link.send(answered=work.id)
