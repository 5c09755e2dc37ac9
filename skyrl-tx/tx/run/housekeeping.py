"""`tx usage` and `tx prune`. Both work beside a running server, or without one."""

from pathlib import Path

import typer
from sqlmodel import Session, func, select

from tx.checkpoints.storage import Storage
from tx.error import TxError
from tx.tinker.store.cleanup import free_files, give_up
from tx.tinker.store.database import Database, open_database
from tx.tinker.store.keys import all_keys
from tx.tinker.store.tables import ClientSession, Fact, Request
from tx.tinker.store.usage import usage_by_tenant


def list_usage(home: Path) -> None:
    with _open(home).read() as session:
        _show(session, _statuses(session))


def prune(home: Path, names: list[str], *, revoked: bool, dry_run: bool) -> None:
    database = _open(home)
    with database.write() as session:
        statuses = _statuses(session)
        if unknown := [name for name in names if name not in statuses]:
            raise TxError(f"no key is named '{unknown[0]}'; see `tx usage`")
        chosen = {name: status for name, status in statuses.items() if name in names or revoked and status == "revoked"}
        if chosen:
            _show(session, chosen)
        if dry_run:
            typer.echo("this was a dry run, and nothing was deleted")
            return
        give_up(session, list(chosen))
    free_files(database, Storage(home))
    typer.echo("deleted what had expired" + (", and all that is listed above" if chosen else ""))


def _open(home: Path) -> Database:
    mark = home / "state-id"
    state_id = mark.read_text().strip() if mark.exists() else None  # there is none until a server starts
    if state_id is None and not (home / "tx.db").exists():
        raise TxError(f"no server has used {home}; check --state-dir")
    database = open_database(home)
    with database.read() as session:
        fact = session.get(Fact, "state_id")
        if (fact and fact.value) != state_id:
            raise TxError(f"the database belongs to another state folder than {home}; check TX_DATABASE_URL")
    return database


def _statuses(session: Session) -> dict[str, str]:
    """Says of each tenant whether it has an active key, only revoked ones, or a key that was never listed."""
    keys = all_keys(session)
    seen = {*session.exec(select(ClientSession.tenant).distinct()), *session.exec(select(Request.tenant).distinct())}
    statuses = dict.fromkeys(sorted(seen), "unlisted")
    return (
        statuses | {key.tenant: "revoked" for key in keys} | {key.tenant: "active" for key in keys if not key.revoked}
    )


def _show(session: Session, statuses: dict[str, str]) -> None:
    usage = usage_by_tenant(session)
    sizes = (func.coalesce(func.length(each), 0) for each in (Request.tensors, Request.result_tensors))
    queued = dict(session.exec(select(Request.tenant, func.sum(sum(sizes))).group_by(Request.tenant)).all())
    typer.echo("name\tkey\truns\trun_bytes\tcheckpoints\tcheckpoint_bytes\ttotal_bytes\trequest_bytes")
    for name, status in statuses.items():
        used = usage[name]
        cells = (name, status, used.runs, used.run_bytes, used.checkpoints, used.checkpoint_bytes, used.total)
        typer.echo("\t".join(map(str, (*cells, queued.get(name, 0)))))
