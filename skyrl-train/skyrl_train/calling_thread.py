"""Runs a user's blocking functions on the thread that started the run, while the event loop runs on another.

Code that was written for a plain script may set signals, as math-verify does, or call `asyncio.run`. The first works
only on the main thread, and the second only where no loop is running.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from skyrl_gym.isolation import DeadlineError
from skyrl_train.error import Error

current: contextvars.ContextVar["CallingThread | None"] = contextvars.ContextVar("calling_thread", default=None)


class _Stopped(BaseException):
    """Raised inside a call that was given up on. `except Exception` must not catch it."""


@dataclass
class _Job:
    function: Callable[[], Any]
    seconds: float
    deadline: float
    outcome: concurrent.futures.Future[Any] = field(default_factory=concurrent.futures.Future)

    def late(self) -> DeadlineError:
        return DeadlineError(f"it did not return within {self.seconds:g} s")


class CallingThread:
    """Takes calls from the loop, one at a time. It must be made and served on the main thread."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread, self._turn = threading.get_ident(), asyncio.Lock()
        self._running: _Job | None = None

    async def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """The function's result. One that is late, or whose caller is cancelled, is interrupted."""
        async with self._turn:
            self._jobs.put(job := _Job(function, seconds, time.monotonic() + seconds))
            outcome = asyncio.wrap_future(job.outcome)
            try:
                await asyncio.wait([outcome], timeout=seconds)
            finally:
                if given_up := outcome.cancel():
                    job.deadline = 0.0
                    if self._running is job:
                        signal.pthread_kill(self._thread, signal.SIGVTALRM)
        if given_up:
            raise job.late()
        return outcome.result()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Takes the signal that interrupts a call. The block must outlast the loop."""
        before = signal.signal(signal.SIGVTALRM, self._stop_if_late)
        try:
            yield
        finally:
            signal.signal(signal.SIGVTALRM, before)

    def serve_until(self, done: concurrent.futures.Future[Any]) -> None:
        done.add_done_callback(lambda _: self._jobs.put(None))
        while job := self._jobs.get():
            if job.outcome.set_running_or_notify_cancel():
                try:
                    job.outcome.set_result(self._run(job))
                except _Stopped:
                    self._disarm()  # it may have struck in the middle of doing so
                    job.outcome.set_exception(job.late())
                except (SystemExit, StopIteration, asyncio.CancelledError) as error:  # these would upset the loop
                    job.outcome.set_exception(Error(f"it raised {error!r}"))
                except Exception as error:
                    job.outcome.set_exception(error)

    def _run(self, job: _Job) -> Any:
        # A runaway regular expression keeps the loop from running, so a timer on processor time sends the signal too.
        signal.setitimer(signal.ITIMER_VIRTUAL, job.seconds, 1.0)
        try:
            self._running = job
            return job.function()
        finally:
            self._disarm()

    def _disarm(self) -> None:
        self._running = None
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def _stop_if_late(self, *unused: object) -> None:
        if self._running is not None and time.monotonic() >= self._running.deadline:
            raise _Stopped
