"""One call into a user's code: its deadline, where it is, and what becomes of whatever it raises."""

import asyncio
import contextlib
import dis
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType, FunctionType
from typing import Any

from skyrl_gym.error import Error
from skyrl_gym.isolation import stacks

_RECHECK_SECONDS = 0.05


class DeadlineError(Error):
    """A call took too long. Not a `TimeoutError`, which the user's code itself may raise."""

    place = ""  # where the call was, if that is known


class Stopped(BaseException):
    """Raised inside code that is past its deadline. `except Exception` must not catch it."""


def _call_site(call: "Call", function: Callable[[], Any]) -> Any:
    return function()


async def _call_site_async(call: "Call", awaitable: Awaitable[Any]) -> Any:
    return await awaitable


current_call: ContextVar["Call | None"] = ContextVar("current_call", default=None)
_sites: ContextVar[tuple[Any, ...]] = ContextVar("call_sites", default=(_call_site, _call_site_async))


def label_calls(owner: int) -> None:
    """Puts a frame with the owner's number under every later call in this context.

    `faulthandler` prints nothing of a frame but its names, so that is how a crash or a freeze is traced to its owner.
    """
    codes = (site.__code__.replace(co_filename=f"<object {owner}>") for site in (_call_site, _call_site_async))
    _sites.set(tuple(FunctionType(code, globals()) for code in codes))


def call_in(frame: FrameType | None) -> "Call | None":
    """The innermost call on the stack that ends in this frame."""
    while frame is not None:
        if frame.f_code.co_name.startswith("_call_site") and frame.f_globals is globals():
            return frame.f_locals["call"]
        frame = frame.f_back
    return None


class Call:
    """A call that may block a thread, be awaited, or do one after the other, all under one deadline."""

    def __init__(self, complaint: str, seconds: float) -> None:
        self.complaint, self.seconds = complaint, seconds
        self.loop_thread = threading.get_ident()
        self.thread: int | None = None  # that runs its blocking part now
        self._cpu_clock = time.CLOCK_PROCESS_CPUTIME_ID
        self.credit = 0.0  # seconds added to its deadline, in which it was not its turn
        self._outer, self._pauses = current_call.get(), 0
        self._due: float | None = None  # by the loop's clock, without the credit
        self._awaited: Awaitable[Any] | None = None
        self._site, self._async_site = _sites.get()

    def run(self, function: Callable[[], Any]) -> Any:
        """Runs the blocking part on this thread. Only an `Exception` comes out, or the user's own Ctrl-C."""
        if hasattr(time, "pthread_getcpuclockid"):  # asked here, since asking about a thread that has ended may crash
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        token, self.thread = current_call.set(self), threading.get_ident()
        try:
            return self._site(self, function)
        except BaseException as raised:
            raise self.tamed(raised) from raised.__cause__
        finally:
            self.thread = None
            current_call.reset(token)

    async def run_async(self, awaitable: Awaitable[Any], *, own: bool = True) -> Any:
        """Awaits the async part in this task, as `run` does. Without `own`, it is a task that the call has started."""
        current_call.set(self)
        if own:
            self._awaited = awaitable
        try:
            return await self._async_site(self, awaitable)
        except asyncio.CancelledError:
            raise
        except BaseException as raised:
            if isinstance(raised, GeneratorExit) and raised.__traceback__ and not raised.__traceback__.tb_next:
                raise  # this coroutine is being closed
            raise self.tamed(raised) from raised.__cause__

    async def wait(self, outcome: asyncio.Future[Any]) -> Any:
        """Awaits the future for the time that the call has left, and then fails it with a `DeadlineError`."""
        loop = outcome.get_loop()
        due = self._due = loop.time() + self.seconds if self._due is None else self._due
        timer: asyncio.TimerHandle

        def check(credit: float) -> None:
            nonlocal timer
            if self._pauses or self.credit > credit:
                timer = loop.call_at(max(due + self.credit, loop.time() + _RECHECK_SECONDS), check, self.credit)
            elif not outcome.done():
                outcome.set_exception(self.late(self.place()))

        timer = loop.call_at(due, check, 0.0)
        try:
            return await outcome
        finally:
            timer.cancel()

    def late(self, place: str) -> DeadlineError:
        error = DeadlineError(self.complaint)
        error.place = place
        return error

    def tamed(self, raised: BaseException) -> BaseException:
        """An `Exception` in place of one that would end the event loop, or that a future cannot carry."""
        if isinstance(raised, Exception) and not isinstance(raised, StopIteration) or _is_a_signal(raised):
            return raised
        if isinstance(raised, Stopped):
            return self.late("")
        return RuntimeError(f"it raised {raised!r}").with_traceback(raised.__traceback__)

    def cpu_seconds(self) -> float:
        """The CPU time of its thread so far."""
        try:
            return time.clock_gettime(self._cpu_clock)
        except OSError:  # the thread has just ended
            return 0.0

    def is_past_halfway(self, now: float) -> bool:
        return self._due is not None and now > self._due - self.seconds / 2

    def place(self, frames: Mapping[int, FrameType] | None = None) -> str:
        """Where it is now. `frames` are those of all threads, if the caller has them."""
        if (thread := self.thread) is not None:
            return stacks.of_thread((frames or sys._current_frames()).get(thread))
        return stacks.of_coroutine(self._awaited)


@contextlib.contextmanager
def deadlines_paused() -> Iterator[None]:
    """Stops the clocks of the calls that this code is in, for a block that has a deadline of its own."""
    calls, call = [], current_call.get()
    while call is not None:
        calls.append(call)
        call._pauses += 1
        call = call._outer
    clock = asyncio.get_running_loop().time
    started = clock()
    try:
        yield
    finally:
        for call in calls:
            call.credit += clock() - started
            call._pauses -= 1


def _is_a_signal(raised: BaseException) -> bool:
    """Whether this came from Ctrl-C or a signal's handler, which ran in the middle of the user's code."""
    if not isinstance(raised, KeyboardInterrupt) or threading.current_thread() is not threading.main_thread():
        return False
    last = raised.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or type(raised) is not KeyboardInterrupt:
        return True
    by_statement = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return not by_statement or last.tb_frame.f_globals.get("__name__") == "asyncio.runners"
