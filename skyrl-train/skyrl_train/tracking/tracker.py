"""Where the loop tells what happened."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from pathlib import Path

from skyrl_train.compute import finished, in_thread
from skyrl_train.config import SkyRLConfig
from skyrl_train.error import CheckpointError
from skyrl_train.tracking.notices import IDLE, IDLE_STEPS, idle_notice
from skyrl_train.tracking.progress import Progress
from skyrl_train.tracking.record import Entry, Record
from skyrl_train.tracking.report import write_report
from skyrl_train.tracking.services import Service, start_services
from skyrl_train.tracking.store import EpisodeStore

logger = logging.getLogger(__name__)

REPORT_SHARE = 0.01  # of the run's time, at most, goes into keeping the report fresh
BACKGROUND_TOKENS, WRITE_SECONDS = 10**6, 3600.0


class Tracker:
    def __init__(self, record: Record, store: EpisodeStore, progress: Progress, services: Sequence[Service]) -> None:
        self.record, self._store, self._progress, self._services = record, store, progress, services
        self._next_report, self.episodes_written = 0.0, finished()
        self._idle_steps, self._idle_warning = 0, IDLE_STEPS  # in a row; the count at which it warns next
        self._marks: dict[int, dict[str, float]] = {}

    def doing(self, activity: str) -> None:
        self._progress.doing(activity)

    def has_evaluation(self, step: int) -> bool:
        last = self.record.last
        return last.get("step") == step and any(key.startswith("eval/") for key in last)

    def mark(self, step: int, keys: Iterable[str]) -> None:
        """Has these metrics logged as 1 with a step to come."""
        self._marks[step] = dict.fromkeys(keys, 1)

    def log(self, step: int, last_step: int, entry: Entry) -> None:
        self._progress.show(step, last_step, entry.metrics)
        if entry.metrics:
            entry |= Entry(self._marks.pop(step, {}))
            self._keep_episodes(step, entry)  # first, so that a step on the curves has its episodes
            self.record.add(step, entry)
            for service in self._services:
                service.log(step, entry.metrics)
            self._watch_idling(entry, ends=step >= last_step)
        if time.monotonic() >= self._next_report:
            self.write_report()

    def _keep_episodes(self, step: int, entry: Entry) -> None:
        """A large step's episodes take seconds, so they are written while the next step samples."""
        self.wait_for_episodes()
        episodes = itertools.chain(*entry.episodes)
        if entry.metrics.get("tokens/sampled", 0) < BACKGROUND_TOKENS:
            self._store.add(step, episodes)
        else:
            self.episodes_written = in_thread(self._store.add, step, episodes)

    def wait_for_episodes(self) -> None:
        writing, self.episodes_written = self.episodes_written, finished()
        if not wait([writing], WRITE_SECONDS).done:
            raise CheckpointError(
                f"a step's episodes are not written in {self.record.folder} after {WRITE_SECONDS:g} s"
            )
        writing.result()

    def _watch_idling(self, entry: Entry, *, ends: bool) -> None:
        """Warns once a few steps in a row have learnt nothing, and ever more rarely while that lasts."""
        self._idle_steps = self._idle_steps + 1 if any(key.startswith(IDLE) for key in entry.metrics) else 0
        if self._idle_steps == self._idle_warning and not ends:  # at its end the run says so in any case
            self._idle_warning *= 4
            logger.warning("%s", idle_notice(self.record))

    def write_report(self) -> None:
        started = time.monotonic()
        write_report([self.record], self.record.folder / "report.html")
        self._next_report = started + (time.monotonic() - started) / REPORT_SHARE


@contextlib.contextmanager
def track(config: SkyRLConfig, folder: Path, step: int | None, *, outside: bool = True) -> Iterator[Tracker]:
    """Opens a run's tracker, which goes on after `step` or starts anew. However the run ends, its report is up to date.

    `outside` is whether the trackers of `trainer.logger` are used.
    """
    record = Record(folder)
    store = EpisodeStore(folder, config.trainer.max_episodes_gb * 1e9, -1 if step is None else step)
    record.rewind(-1 if step is None else step)
    services = start_services(config, folder, step) if outside else []
    with Progress() as progress:
        tracker = Tracker(record, store, progress, services)
        try:
            yield tracker
        finally:
            for service in services:
                service.close()
            tracker.wait_for_episodes()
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
