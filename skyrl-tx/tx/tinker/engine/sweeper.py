"""Periodically frees expired sessions, answers, training states and checkpoints."""

import logging
import time

from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import col, delete, update

from tx.tinker.engine.context import EngineContext
from tx.tinker.engine.live_states import LiveStates
from tx.tinker.store.cleanup import free_files
from tx.tinker.store.tables import ClientSession, Request

logger = logging.getLogger(__name__)

PERIOD = 60  # seconds, as are the next two
ANSWER_LIFE = 24 * 3600
SILENT_SESSION_LIFE = 7 * 24 * 3600


class Sweeper:
    def __init__(self, context: EngineContext, states: LiveStates) -> None:
        self._context, self._states, self._started = context, states, time.time()
        self.due = self._started

    def sweep(self) -> None:
        now, database = time.time(), self._context.database
        self.due = now + PERIOD
        # While the server was down, no client could be heard or fetch its answers.
        with database.write() as session:
            if now - self._started > SILENT_SESSION_LIFE:
                silent = col(ClientSession.last_heard) < now - SILENT_SESSION_LIFE
                session.connection().execute(update(ClientSession).where(silent).values(finished=True))
            if now - self._started > ANSWER_LIFE / 24:
                old = (col(Request.answered) < now - ANSWER_LIFE, ~col(Request.open))
                session.connection().execute(delete(Request).where(*old))
        try:
            free_files(database, self._context.storage)
        except SQLAlchemyError:
            raise
        except Exception as error:  # each file system has its own, and none should stop training
            logger.warning("cannot remove expired files: %s", error)
        self._states.forget_ended()
