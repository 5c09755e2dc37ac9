"""What each tenant keeps on disk, and the quota on it."""

from collections import defaultdict
from dataclasses import dataclass

from sqlmodel import Session, col, select

from tx.error import TxError
from tx.tinker.store.checkpoints import unexpired
from tx.tinker.store.tables import Checkpoint, ClientSession, Run


@dataclass
class Usage:
    runs: int = 0
    run_bytes: int = 0
    checkpoints: int = 0
    checkpoint_bytes: int = 0

    @property
    def total(self) -> int:
        return self.run_bytes + self.checkpoint_bytes


def usage_by_tenant(session: Session, tenant: str | None = None, *, without: str = "") -> dict[str, Usage]:
    """Adds up the runs of unfinished sessions and the unexpired checkpoints, except the one whose id is `without`.

    A tenant's copies of one checkpoint share their files, which count once.
    """
    runs = select(Run.tenant, Run.state_bytes).join(ClientSession, col(ClientSession.id) == Run.session_id)
    runs = runs.where(~col(ClientSession.finished), ~col(Run.ended))
    saves = select(Checkpoint.tenant, Checkpoint.location, Checkpoint.files).where(
        unexpired(), Checkpoint.id != without
    )
    if tenant is not None:
        runs, saves = runs.where(Run.tenant == tenant), saves.where(Checkpoint.tenant == tenant)
    found: dict[str, Usage] = defaultdict(Usage)
    for owner, size in session.exec(runs):
        found[owner].runs += 1
        found[owner].run_bytes += size
    counted = set()
    for owner, location, files in session.exec(saves):
        found[owner].checkpoints += 1
        found[owner].checkpoint_bytes += 0 if (owner, location) in counted else sum(files.values())
        counted.add((owner, location))
    return found


def check_quota(session: Session, tenant: str, quota: int, what: str, size: int, *, replaces: str = "") -> None:
    """Refuses `what` if its `size` bytes would take the tenant over `quota`. A quota of 0 is none."""
    if quota and size and (used := usage_by_tenant(session, tenant, without=replaces)[tenant]).total + size > quota:
        raise TxError(
            f"{what} needs {size:,} bytes, which would take this key over its disk quota of {quota:,} (the server's "
            f"max_disk_bytes); its runs hold {used.run_bytes:,} and its checkpoints {used.checkpoint_bytes:,}. "
            "Delete checkpoints, or close clients that you no longer use"
        )
