"""Saying what a run waits for, when it has waited long."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

logger = logging.getLogger(__name__)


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
