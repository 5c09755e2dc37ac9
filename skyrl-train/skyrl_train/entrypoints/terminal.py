"""How a command behaves as a process: its messages, its exit status, Ctrl-C and SIGTERM."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from skyrl_train.blocking import Terminated, on_sigterm, raise_terminated
from skyrl_train.compute import tune_allocator
from skyrl_train.error import Error
from skyrl_train.tracking.text import printable

INTERRUPTED, TERMINATED = 130, 143  # what a shell reports for SIGINT and SIGTERM


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(label + printable(record.getMessage()), file=sys.stderr)  # looked up now: the progress bar replaces it


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """A mistake that the user can mend becomes one message and status 1. Anything else is our bug, and shows it."""
    tune_allocator()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for package in ("skyrl_train", "skyrl_gym"):
        logger = logging.getLogger(package)
        logger.handlers, logger.level, logger.propagate = [_ToTerminal()], logging.INFO, False
    try:
        with on_sigterm(raise_terminated):
            yield
    except Error as error:
        sys.exit(f"error: {printable(error)}")
    except KeyboardInterrupt as stop:
        word, status = ("terminated", TERMINATED) if isinstance(stop, Terminated) else ("interrupted", INTERRUPTED)
        print(word, file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(status)  # after a second Ctrl-C the compute thread may be minutes from done
