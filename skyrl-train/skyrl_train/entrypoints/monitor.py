"""`monitor`: showing run folders."""

import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live

from skyrl_train.checkpoints.folders import is_running, made_by
from skyrl_train.config.layers import read_file
from skyrl_train.error import CheckpointError
from skyrl_train.tracking.monitor import dashboard
from skyrl_train.tracking.record import Record
from skyrl_train.tracking.report import write_report

REFRESH_SECONDS = 2.0


def check_run_folder(folder: Path) -> None:
    if made_by(folder) is None:
        raise CheckpointError(f"{folder} is not a run folder: it has no config.toml that a run wrote")
    read_file(folder / "config.toml")  # refuses a later format


def watch(folders: Sequence[Path], *, once: bool, samples: int, html: Path | None) -> None:
    """Shows the runs, or writes their report to `html`. In a terminal it follows the runs until the last one ends."""
    for folder in folders:
        check_run_folder(folder)
    if html is not None:
        if html.suffix.lower() not in (".html", ".htm"):
            raise CheckpointError(f"--html: the name {html} must end in .html")
        write_report([Record.read(folder) for folder in folders], html)
        print(f"report: {html}")
        return

    records = [*map(Record, folders)]

    def draw() -> Group:
        return Group(*(dashboard(each.refresh(), running=is_running(each.folder), samples=samples) for each in records))

    console = Console()
    if console.is_terminal and not once and any(map(is_running, folders)):
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while any(map(is_running, folders)):
                live.update(draw(), refresh=True)
                time.sleep(REFRESH_SECONDS)
    console.print(draw())
