"""Shows that a long pass over rows is getting on."""

import logging
import time
from collections.abc import Iterable, Iterator, Sized

logger = logging.getLogger(__name__)

SECONDS = 5.0  # between two lines


def with_progress[Item](rows: Iterable[Item], activity: str) -> Iterator[Item]:
    """Yields the rows, and every few seconds logs how many are done, at the level INFO. A short pass logs nothing."""
    total = f" of {len(rows):,}" if isinstance(rows, Sized) else ""
    due = time.monotonic() + SECONDS
    for done, row in enumerate(rows, 1):
        yield row
        if time.monotonic() >= due:
            logger.info("%s: %s%s rows", activity, f"{done:,}", total)
            due = time.monotonic() + SECONDS
