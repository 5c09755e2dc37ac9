"""Runs async work from blocking code, and ends it in good time on Ctrl-C, on SIGTERM or at a deadline."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from typing import Any, NoReturn

from skyrl_train import calling_thread

logger = logging.getLogger(__name__)

GRACE_SECONDS = 3.0  # for environments to close
_ENDINGS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


async def stop(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancels the tasks, and then their clean-up if that takes long. One that ignores both is left behind."""
    for seconds in (GRACE_SECONDS, GRACE_SECONDS / 10):
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running, timeout=seconds)


async def promptly_cancelled[Result](work: Awaitable[Result]) -> Result:
    """Awaits the work so that a cancellation takes effect within seconds, whatever the work is stuck in."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await stop([task])
        raise


async def uncancelled(work: Awaitable[None]) -> None:
    """Awaits the work so that a cancellation takes effect only once it is done."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. Whatever winds up after Ctrl-C does so after this too."""


def raise_terminated(*unused: object) -> NoReturn:
    raise Terminated


@contextlib.contextmanager
def on_sigterm(handler: Callable[..., object]) -> Iterator[None]:
    """Handles SIGTERM within a block, the SIGHUP of a terminal that closes, and Slurm's notice of preemption, SIGUSR1.

    It leaves alone a signal that the program that we run in handles itself, or ignores as under `nohup`.
    """
    signals = _ENDINGS if threading.current_thread() is threading.main_thread() else ()
    ours = [each for each in signals if signal.getsignal(each) in (signal.SIG_DFL, raise_terminated)]
    before = {each: signal.signal(each, handler) for each in ours}
    try:
        yield
    finally:
        for each, earlier in before.items():
            signal.signal(each, earlier)


def run_blocking[Result](work: Coroutine[Any, Any, Result], *, takes_calls: bool = False) -> Result:
    """Runs a coroutine to its end from blocking code.

    Ctrl-C or SIGTERM cancels the work, waits for it to wind up, and then raises `KeyboardInterrupt`. With
    `takes_calls`, the work may hand blocking calls back to this thread, if it is the main one.
    """
    loop, terminated = asyncio.new_event_loop(), threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    caller, context = calling_thread.CallingThread() if takes_calls and is_main else None, contextvars.copy_context()
    context.run(calling_thread.current.set, caller)
    task = loop.create_task(work, context=context)

    def terminate(*unused: object) -> None:
        if not terminated.is_set():  # a second one must not cut the save short
            terminated.set()
            loop.call_soon_threadsafe(task.cancel)

    with on_sigterm(terminate), caller.interruptible() if caller else contextlib.nullcontext():
        try:
            return _run_beside(task, caller) if caller or _has_loop() else _run_here(task)
        except asyncio.CancelledError:
            if terminated.is_set():
                raise Terminated from None
            raise
        finally:
            with contextlib.suppress(RuntimeError):  # after a second Ctrl-C it is still running, on its own thread
                loop.close()


def _has_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop() is not None
    return False


def _run_here[Result](task: asyncio.Task[Result]) -> Result:
    """Runs the task on this thread.

    The runner handles Ctrl-C. It is not closed, since that would wait without end for what ignores cancellation.
    """

    async def result() -> Result:
        return await task

    runner = asyncio.Runner(loop_factory=task.get_loop)
    try:
        return _until_done(task, lambda: runner.run(result()))
    finally:
        _wind_up(task.get_loop())


def _run_beside[Result](task: asyncio.Task[Result], caller: calling_thread.CallingThread | None) -> Result:
    """Runs the task on another thread, for a caller that takes calls, or has a loop already as a notebook has."""
    loop = task.get_loop()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            running = thread.submit(_until_done, task, lambda: loop.run_until_complete(task))
            if caller is not None:
                caller.serve_until(running)
            return running.result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.submit(_wind_up, loop)


def _until_done[Result](task: asyncio.Task[Result], run: Callable[[], Result]) -> Result:
    """Runs the loop again if something other than the task ends it, such as an environment that calls `loop.stop`."""
    while True:
        try:
            return run()
        except (SystemExit, RuntimeError) as error:
            stopped = isinstance(error, SystemExit) or str(error).startswith("Event loop stopped")
            if not stopped or _is_in_a_signal_handler(error):
                raise
            if task.done():
                return task.result()
            logger.warning("something stopped the event loop (%r); the run goes on", error)


def _is_in_a_signal_handler(error: BaseException) -> bool:
    """Whether one of the program's own signal handlers raised this, which is how a program asks to exit."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _wind_up(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_until_complete(stop(asyncio.all_tasks(loop)))
    loop.run_until_complete(loop.shutdown_asyncgens())
