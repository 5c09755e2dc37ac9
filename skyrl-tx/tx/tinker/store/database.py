"""Connecting, migrating, and transactions."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlmodel import Session

from tx.error import TxError

URL_VARIABLE = "TX_DATABASE_URL"


class Database:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir, self._engine = state_dir, _connect(_url(state_dir))
        self._writer = self._engine.execution_options(writes=True)
        self._writing = threading.Lock()

    @contextlib.contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self._engine) as session:
            yield session

    @contextlib.contextmanager
    def write(self) -> Iterator[Session]:
        """Opens a write transaction.

        A process has one at a time, so that requests become visible in the order of their numbers.
        """
        with self._writing, Session(self._writer, expire_on_commit=False) as session, session.begin():
            yield session

    def migrate(self) -> None:
        from alembic import command, config, util

        options = config.Config()
        options.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        try:
            with self._writer.begin() as connection:
                options.attributes.update(connection=connection, state_dir=self._state_dir)
                command.upgrade(options, "head")
        except util.CommandError as error:
            raise TxError(f"the database was written by a newer tx; upgrade this one ({error})") from error
        except DBAPIError as error:
            reason = str(error.orig).strip().splitlines()[0]
            raise TxError(f"cannot open the database {self._engine.url}: {reason}") from error


def _url(state_dir: Path) -> sqlalchemy.URL:
    if not (given := os.environ.get(URL_VARIABLE)):
        return sqlalchemy.URL.create("sqlite", database=str(state_dir / "tx.db"))
    try:
        url = sqlalchemy.make_url(given)
    except (ArgumentError, ValueError) as error:
        raise TxError(f"{URL_VARIABLE} is not a URL like postgresql://user@host/database") from error
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise TxError(f"{URL_VARIABLE} must name a PostgreSQL database or an SQLite file")
    return url.set(drivername="sqlite")


def _connect(url: sqlalchemy.URL) -> sqlalchemy.Engine:
    options: dict[str, Any] = {"pool_size": 8, "max_overflow": 32, "hide_parameters": True}
    if url.drivername != "sqlite":
        try:
            return sqlalchemy.create_engine(url, pool_pre_ping=True, connect_args={"connect_timeout": 10}, **options)
        except ImportError as error:
            raise TxError("PostgreSQL needs skyrl-tx's `postgres` extra") from error
    engine = sqlalchemy.create_engine(url, connect_args={"timeout": 60, "isolation_level": None}, **options)

    @sqlalchemy.event.listens_for(engine, "connect")
    def prepare(connection: Any, record: Any) -> None:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=FULL")  # files are deleted on the strength of a commit

    @sqlalchemy.event.listens_for(engine, "begin")
    def begin(connection: sqlalchemy.Connection) -> None:
        # A transaction that reads and only then asks for the lock fails at once, instead of waiting for it.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")

    return engine


def open_database(state_dir: Path) -> Database:
    """Opens the database, making the state folder and the schema if need be. Only its owner can read the folder."""
    try:
        state_dir.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise TxError(f"cannot make the folder {state_dir}: {error.strerror}") from error
    database = Database(state_dir)
    database.migrate()
    return database
