"""Finding and removing checkpoints. A name is only ever a column: files are stored under a random id."""

import re
import time
from typing import Any

from sqlmodel import Session, col, delete, or_, select

from tx.checkpoints.storage import Storage
from tx.error import NotFound, TxError
from tx.tinker.store.database import Database
from tx.tinker.store.tables import Checkpoint

NAME = r"[A-Za-z0-9_][A-Za-z0-9_.+=@-]{0,199}"
IDLE_SAMPLER_SECONDS = 3600  # how long an unnamed save that is no longer its run's newest outlives its last use
_PATH = re.compile(rf"tinker://([\w:-]{{1,100}})/(?:(weights|sampler_weights|external_weights)/)?({NAME})", re.ASCII)


def unexpired() -> Any:
    return or_(col(Checkpoint.expires).is_(None), col(Checkpoint.expires) > time.time())


def named(session: Session, run_id: str, kind: str, name: str) -> Checkpoint | None:
    same = (Checkpoint.run_id == run_id, Checkpoint.kind == kind, Checkpoint.name == name)
    return session.exec(select(Checkpoint).where(*same, unexpired())).first()


def at_path(session: Session, tenant: str, path: str, *, own: bool = False) -> Checkpoint:
    """Finds the checkpoint at a tinker:// path. It must be the tenant's or, unless `own` is set, a published one."""
    if (parsed := _PATH.fullmatch(path)) is None:
        raise TxError(f"{path!r} is not a path like tinker://RUN/weights/NAME or tinker://RUN/sampler_weights/NAME")
    found = named(session, parsed[1], parsed[2] or "sampler_weights", parsed[3])
    if found is None or found.tenant != tenant and (own or not found.public):
        raise NotFound(f"this key has no checkpoint {path}; it may have expired or been deleted")
    return found


def remove(database: Database, storage: Storage, checkpoint: Checkpoint) -> None:
    """Deletes an expired checkpoint's row, and its files unless a copy shares them.

    The row goes last, so a removal cut short is finished later.
    """
    with database.write() as session:
        session.get(Checkpoint, checkpoint.id, with_for_update=True)  # waits for a copy that is being made of it
        shared = session.exec(
            select(Checkpoint.id).where(Checkpoint.location == checkpoint.location, unexpired())
        ).first()
    if shared is None:
        storage.delete(checkpoint.location)
    with database.write() as session:
        session.connection().execute(delete(Checkpoint).where(col(Checkpoint.id) == checkpoint.id))
