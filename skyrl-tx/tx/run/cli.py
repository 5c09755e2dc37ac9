"""The commands. Each imports what it needs, so that `--help` is quick."""

import datetime
import importlib.metadata
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tx.run.options import reporting_errors, with_flags
from tx.settings import Settings, TrainSettings

app = typer.Typer(
    help="A self-hosted Tinker server.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
keys = typer.Typer(help="API keys. Once there is one, every request needs one.", no_args_is_help=True)
app.add_typer(keys, name="keys")

StateDir = Annotated[Path, typer.Option(help="The server's.")]
DEFAULT_STATE_DIR = Settings.model_fields["state_dir"].default


@app.callback()
def prepare() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tx").setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


@app.command()
@with_flags
def serve(settings: Settings) -> None:
    """Serve base models to the tinker SDK. TX_DATABASE_URL chooses PostgreSQL over SQLite."""
    # The SDK and transformers import torch if they find it, which takes seconds and hundreds of MB.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    from tx.run import serve

    serve.serve(settings)


@app.command()
@with_flags
def train(settings: TrainSettings) -> None:
    """Train a LoRA adapter on a data set, with no server."""
    from tx.run import train

    train.train(settings)


@app.command()
@reporting_errors
def usage(state_dir: StateDir = DEFAULT_STATE_DIR) -> None:
    """List what each key keeps on disk."""
    from tx.run.housekeeping import list_usage

    list_usage(state_dir.expanduser())


@app.command()
@reporting_errors
def prune(
    name: Annotated[
        list[str] | None, typer.Option(help="Also delete all that this key's name has. Repeatable.")
    ] = None,
    revoked: Annotated[bool, typer.Option("--revoked", help="Also all of each name whose keys are revoked.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List those names' usage, and delete nothing.")] = False,
    state_dir: StateDir = DEFAULT_STATE_DIR,
) -> None:
    """Delete expired checkpoints and the states of finished runs."""
    from tx.run import housekeeping

    housekeeping.prune(state_dir.expanduser(), name or [], revoked=revoked, dry_run=dry_run)


@app.command()
def version() -> None:
    """Print the version."""
    typer.echo(f"tx {importlib.metadata.version('skyrl-tx')}")


@keys.command()
@reporting_errors
def add(name: str, state_dir: StateDir = DEFAULT_STATE_DIR) -> None:
    """Make a key, and print it once. Keys of one name share their runs."""
    from tx.tinker.store.database import open_database
    from tx.tinker.store.keys import add_key

    with open_database(state_dir.expanduser()).write() as session:
        key = add_key(session, name)
    typer.echo(key)


@keys.command()
@reporting_errors
def revoke(name: str, state_dir: StateDir = DEFAULT_STATE_DIR) -> None:
    """Revoke the keys of a name. Its runs stay, for a new key of that name, until `tx prune --revoked`."""
    from tx.tinker.store.database import open_database
    from tx.tinker.store.keys import revoke_keys

    with open_database(state_dir.expanduser()).write() as session:
        count = revoke_keys(session, name)
    typer.echo(f"revoked {count}")


@keys.command("list")
@reporting_errors
def list_keys(state_dir: StateDir = DEFAULT_STATE_DIR) -> None:
    """List the keys' names."""
    from tx.tinker.store.database import open_database
    from tx.tinker.store.keys import all_keys

    with open_database(state_dir.expanduser()).read() as session:
        for key in all_keys(session):
            typer.echo(f"{key.tenant}\t{datetime.date.fromtimestamp(key.created)}\t{'revoked' * key.revoked}".strip())
