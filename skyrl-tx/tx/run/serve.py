"""`tx serve`: checks the settings and the stored state, starts the engine, and then serves HTTP."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
from pathlib import Path

import filelock
import uvicorn
from sqlmodel import Session, col, select, update

from tx.checkpoints.storage import Storage
from tx.error import TxError
from tx.settings import Settings
from tx.tinker.api.app import create_app
from tx.tinker.api.base_models import BaseModels
from tx.tinker.api.gate import is_loopback
from tx.tinker.api.service import Service
from tx.tinker.api.supervisor import Supervisor
from tx.tinker.store.database import open_database
from tx.tinker.store.keys import has_keys
from tx.tinker.store.tables import Fact, Request, Run, SamplingSession

logger = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    home, root = settings.state_dir.expanduser().resolve(), settings.checkpoint_dir.rstrip("/")
    root = root if not root or "://" in root else str(Path(root).expanduser().resolve())
    settings = settings.model_copy(update={"state_dir": home, "checkpoint_dir": root})
    database, storage = open_database(home), Storage(home)
    with database.read() as session:
        if not is_loopback(settings.host) and not has_keys(session):
            raise TxError(f"--host {settings.host} needs a key; run `tx keys add NAME --state-dir {home}`")
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(home / "server.lock", timeout=0))
        except filelock.Timeout as error:
            raise TxError(f"another server is using {home}") from error
        listener = held.enter_context(_bind(settings.host, settings.port))
        storage.check_writable(root or "checkpoints")
        models = BaseModels(settings)
        with database.write() as session:
            signing_key = _claim(session, home)
            _match_models(session, models, home)
        engine = Supervisor(settings, {model.name: model.architecture for model in models}, database)
        asyncio.run(_run(Service(settings, models, database, storage, engine, signing_key), listener))


async def _run(service: Service, listener: socket.socket) -> None:
    options = {"log_level": "warning", "timeout_keep_alive": 600, "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(create_app(service), lifespan="off", ws="none", **options))  # type: ignore[arg-type]
    try:
        await service.engine.start()
        listener.listen()
        host, port = listener.getsockname()[:2]
        names = " and ".join(service.settings.base_model)
        logger.info("serving %s at http://%s:%d", names, f"[{host}]" if ":" in host else host, port)
        async with asyncio.TaskGroup() as tasks:
            supervising = tasks.create_task(service.engine.supervise())
            await server.serve([listener])
            supervising.cancel()
    finally:
        await service.engine.stop()


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # with the protocol named, asyncio turns off Nagle's delay
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise TxError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener


def _claim(session: Session, home: Path) -> bytes:
    """Ties the database and the folder to each other, since each is half of the state. Returns the signing key."""
    mark, fact = home / "state-id", session.get(Fact, "state_id")
    ours = mark.read_text().strip() if mark.exists() else ""
    if fact is None and any(path for folder in ("live", "checkpoints") for path in (home / folder).glob("*")):
        raise TxError(f"{home} holds the adapters of another database; check TX_DATABASE_URL")
    if fact is not None and fact.value != ours:
        raise TxError(f"the database belongs to another state folder than {home}; check TX_DATABASE_URL")
    if fact is None:
        with mark.open("w") as file:
            file.write(ours := secrets.token_hex(16))
            file.flush()
            os.fsync(file.fileno())
        session.add_all([Fact(name="state_id", value=ours), Fact(name="signing_key", value=secrets.token_hex(32))])
    return session.get_one(Fact, "signing_key").value.encode()


def _match_models(session: Session, models: BaseModels, home: Path) -> None:
    """Checks that the stored work can go on with these base models, and respells a folder that has a new path.

    A model may be left out once nothing waits for it. Its runs and checkpoints stay, for a later start.
    """
    tables = (Run, SamplingSession, Request)
    stored = [set(session.exec(select(table.base_model).distinct())) for table in tables]
    served = {name: models.find(name) for name in set().union(*stored)}
    waiting = session.exec(select(Request.base_model).where(col(Request.open)).distinct())
    if absent := [name for name in waiting if served[name] is None]:
        raise TxError(f"{home} holds unfinished requests for '{absent[0]}'; add it with --base-model")
    if (absent := sorted(name for name in stored[0] if served[name] is None)) and len(absent) == len(stored[0]):
        raise TxError(f"{home} holds adapters for '{absent[0]}'; add it with --base-model, or use another --state-dir")
    for name in absent:
        logger.warning("the adapters for '%s' are kept, but cannot be used until it is served again", name)
    for name, model in served.items():
        for table in tables if model is not None and model.name != name else ():
            same = update(table).where(col(table.base_model) == name)
            session.connection().execute(same.values(base_model=model and model.name))
