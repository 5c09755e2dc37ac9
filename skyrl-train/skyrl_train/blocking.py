"""Running a command from ordinary, blocking code."""

import asyncio
import concurrent.futures
import contextlib
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NoReturn

from skyrl_train.controller.cancelling import stop


class Terminated(KeyboardInterrupt):
    """SIGTERM came. Whatever winds up after Ctrl-C does so after this too."""


def raise_terminated(*unused: object) -> NoReturn:
    raise Terminated


@contextlib.contextmanager
def on_sigterm(handler: Callable[..., object]) -> Iterator[None]:
    """Unless the program that we run in has a handler of its own."""
    before = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or before not in (signal.SIG_DFL, raise_terminated):
        yield
        return
    signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def run_blocking[Result](work: Coroutine[Any, Any, Result]) -> Result:
    """Ctrl-C or SIGTERM cancels the work, waits for it to wind up, and then raises `KeyboardInterrupt`."""
    loop, terminated = asyncio.new_event_loop(), threading.Event()
    task = loop.create_task(work)

    def terminate(*unused: object) -> None:
        if not terminated.is_set():  # a second one must not cut the save short
            terminated.set()
            loop.call_soon_threadsafe(task.cancel)

    with contextlib.closing(loop), on_sigterm(terminate):
        try:
            return _run_beside(task) if _has_loop() else _run_here(task)
        except asyncio.CancelledError:
            if terminated.is_set():
                raise Terminated from None
            raise


def _has_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop() is not None
    return False


def _run_here[Result](task: asyncio.Task[Result]) -> Result:
    """The runner handles Ctrl-C. It is not closed, since that would wait without end for what ignores cancellation."""

    async def result() -> Result:
        return await task

    try:
        return asyncio.Runner(loop_factory=task.get_loop).run(result())
    finally:
        _wind_up(task.get_loop())


def _run_beside[Result](task: asyncio.Task[Result]) -> Result:
    """For a thread that has an event loop already, as a notebook's has."""
    loop = task.get_loop()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(loop.run_until_complete, task).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.submit(_wind_up, loop)


def _wind_up(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_until_complete(stop(asyncio.all_tasks(loop)))
    loop.run_until_complete(loop.shutdown_asyncgens())
