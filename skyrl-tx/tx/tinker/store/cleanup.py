"""Frees what is no longer kept. The engine does so periodically, and `tx prune` on demand, beside it or alone."""

import time
from collections.abc import Collection

from sqlmodel import Session, col, exists, or_, select, update

from tx.checkpoints.storage import Storage
from tx.tinker.store import queue
from tx.tinker.store.checkpoints import remove
from tx.tinker.store.database import Database
from tx.tinker.store.tables import Checkpoint, ClientSession, Request, Run


def give_up(session: Session, tenants: Collection[str]) -> None:
    """Finishes the tenants' sessions, drops their requests and expires their checkpoints, for `free_files`."""
    execute = session.connection().execute
    execute(update(ClientSession).where(col(ClientSession.tenant).in_(tenants)).values(finished=True))
    execute(update(Checkpoint).where(col(Checkpoint.tenant).in_(tenants)).values(expires=0))
    theirs = col(Request.tenant).in_(tenants)
    queue.abandon(session, "the server's operator pruned this key's files", theirs)
    result = {"error": "the server's operator pruned this key's answers", "category": "user"}
    holding = update(Request).where(theirs, col(Request.result_tensors).is_not(None))
    execute(holding.values(result=result, result_tensors=None))


def free_files(database: Database, storage: Storage) -> None:
    """Ends the runs of finished sessions, and deletes their states and all expired checkpoints."""
    with database.write() as session:
        locations = _end_runs(session)
    for location in locations:
        storage.delete(location)
    with database.read() as session:
        expired = session.exec(select(Checkpoint).where(col(Checkpoint.expires) <= time.time())).all()
    for checkpoint in expired:
        remove(database, storage, checkpoint)


def _end_runs(session: Session) -> list[str]:
    """Ends the runs of finished sessions, and returns the locations of their states.

    A run ends only once all its requests are answered. Its named checkpoints stay.
    """
    waiting = exists().where(col(Request.owner) == Run.id, col(Request.answered).is_(None))
    left = or_(~col(Run.ended), col(Run.state_location).is_not(None))  # an engine may write just after `tx prune`
    query = select(Run).join(ClientSession, col(ClientSession.id) == Run.session_id)
    locations = []
    for run in session.exec(query.where(col(ClientSession.finished), left, ~waiting)).all():
        locations += [run.state_location] if run.state_location else []
        run.state_location, run.ended = None, True
        unnamed = (col(Checkpoint.run_id) == run.id, col(Checkpoint.name).is_(None))
        session.connection().execute(update(Checkpoint).where(*unnamed).values(expires=0))
        queue.close_through(session, run.id, run.last_seq_id)
    return locations
