"""Where the loop tells what happened."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from skyrl_train.config import SkyRLConfig
from skyrl_train.tracking.progress import Progress
from skyrl_train.tracking.record import Entry, Record
from skyrl_train.tracking.report import write_report
from skyrl_train.tracking.services import Service, start_services

logger = logging.getLogger(__name__)

REPORT_SHARE = 0.01  # of the run's time, at most, goes into keeping the report fresh


class Tracker:
    def __init__(self, record: Record, progress: Progress, services: Sequence[Service]) -> None:
        self.record, self._progress, self._services = record, progress, services
        self._next_report = 0.0

    def doing(self, activity: str) -> None:
        self._progress.doing(activity)

    def has_evaluation(self, step: int) -> bool:
        last = self.record.metrics[-1] if self.record.metrics else {}
        return last.get("step") == step and any(key.startswith("eval/") for key in last)

    def log(self, step: int, last_step: int, entry: Entry) -> None:
        self._progress.show(step, last_step, entry.metrics)
        if entry.metrics:
            self.record.add(step, entry)
            for service in self._services:
                service.log(step, entry.metrics)
        if time.monotonic() >= self._next_report:
            self.write_report()

    def write_report(self) -> None:
        started = time.monotonic()
        write_report([self.record], self.record.folder / "report.html")
        self._next_report = started + (time.monotonic() - started) / REPORT_SHARE


@contextlib.contextmanager
def track(config: SkyRLConfig | None, folder: Path, step: int | None) -> Iterator[Tracker]:
    """Opens a run's tracker, which goes on after `step` or starts anew. However the run ends, its report is up to date.

    Without a config, no outside tracker is used.
    """
    record = Record.read(folder)
    record.rewind(-1 if step is None else step)
    services = [] if config is None else start_services(config, folder, step)
    with Progress() as progress:
        tracker = Tracker(record, progress, services)
        try:
            yield tracker
        finally:
            for service in services:
                service.close()
            tracker.write_report()


@contextlib.contextmanager
def naming_stalls(seconds: float, activity: str, waits_for: Callable[[], str]) -> Iterator[None]:
    """Warns every so many seconds until the block ends. It stops nothing: each wait has a deadline of its own."""
    loop = asyncio.get_running_loop()
    started = loop.time()
    timer: asyncio.TimerHandle

    def warn() -> None:
        nonlocal timer
        logger.warning("%s for %.0f s, and waits for %s", activity, loop.time() - started, waits_for())
        timer = loop.call_later(seconds, warn)

    timer = loop.call_later(seconds, warn)
    try:
        yield
    finally:
        timer.cancel()
