"""Periodically frees expired sessions, answers, training states and checkpoints."""

import logging
import time

from sqlmodel import col, delete, exists, select, update

from tx.tinker.engine.context import EngineContext
from tx.tinker.engine.live_states import LiveStates
from tx.tinker.store import queue
from tx.tinker.store.checkpoints import remove
from tx.tinker.store.tables import Checkpoint, ClientSession, Request, Run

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
        locations = self._end_runs()
        with database.read() as session:
            expired = session.exec(select(Checkpoint).where(col(Checkpoint.expires) <= now)).all()
        try:
            for location in locations:
                self._context.storage.delete(location)
            for checkpoint in expired:
                remove(database, self._context.storage, checkpoint)
        except Exception as error:  # each file system has its own, and none should stop training
            logger.warning("cannot remove expired files: %s", error)

    def _end_runs(self) -> list[str]:
        """Ends the runs of finished sessions, and returns the locations of their states, to be deleted.

        A run ends only once all its requests are answered. Its named checkpoints stay.
        """
        waiting = exists().where(col(Request.owner) == Run.id, col(Request.answered).is_(None))
        query = select(Run).join(ClientSession, col(ClientSession.id) == Run.session_id)
        query = query.where(col(ClientSession.finished), ~col(Run.ended), ~waiting)
        locations = []
        with self._context.database.write() as session:
            for run in session.exec(query).all():
                locations += [run.state_location] if run.state_location else []
                run.state_location, run.ended = None, True
                unnamed = (col(Checkpoint.run_id) == run.id, col(Checkpoint.name).is_(None))
                session.connection().execute(update(Checkpoint).where(*unnamed).values(expires=0))
                queue.close_through(session, run.id, run.last_seq_id)
                self._states.forget(run.id)
        return locations
