"""Keeps what a user's code calls or leaves running from ending this process, or from keeping it alive.

The hooks are installed at the first call into such code. Outside of one, and of the tasks that it starts, they do
nothing.
"""

import asyncio
import concurrent.futures.process
import concurrent.futures.thread
import contextlib
import functools
import logging
import multiprocessing.process
import os
import threading
import weakref
from collections.abc import Awaitable, Iterator
from typing import Any, NoReturn

from skyrl_gym.isolation.call import Call, DeadlineError, current_call
from skyrl_gym.isolation.watchdog import WATCHDOG

logger = logging.getLogger(__name__)

WIND_UP_SECONDS = 5.0  # for async code that was cancelled


@contextlib.contextmanager
def watched(complaint: str, seconds: float) -> Iterator[Call]:
    """A call into a user's code, for the length of the block. `complaint` says that it missed its deadline."""
    _install_hooks()
    loop = asyncio._get_running_loop()
    if loop is not None and loop.get_task_factory() is None:
        loop.set_task_factory(_make_task)
    WATCHDOG.watch(call := Call(complaint, seconds))
    try:
        yield call
    except DeadlineError as error:
        if error.place and str(error) == complaint and not WATCHDOG.supervised:
            _warn_once(f"{complaint}; it was in {error.place}")
        raise
    finally:
        WATCHDOG.release(call)


async def contained[Result](seconds: float, complaint: str, work: Awaitable[Result]) -> Result:
    """Awaits a user's code in this process, and raises `DeadlineError(complaint)` after `seconds`.

    Whatever the code raises comes out as an `Exception`. Late work is cancelled, and left behind if it will not end.
    """
    task = OneTask()
    try:
        with watched(complaint, seconds) as call:
            return await task.run(call, work)
    finally:
        task.stop()


class OneTask:
    """Awaits one call after another in a task of their own.

    It is one task because things like anyio's cancel scopes must be left in the task that entered them. It is not the
    caller's, so that a call can be left behind, and cannot cancel the caller.
    """

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None
        self._jobs: asyncio.Queue[Any] = asyncio.Queue()

    async def run(self, call: Call, awaitable: Awaitable[Any]) -> Any:
        loop = asyncio.get_running_loop()
        if self._task is None or self._task.done():
            self._jobs = asyncio.Queue()
            self._task = asyncio.Task(self._serve(self._jobs), loop=loop)
        task, outcome, ended = self._task, loop.create_future(), loop.create_future()
        self._jobs.put_nowait((call, awaitable, outcome, ended))
        try:
            return await call.wait(outcome)
        finally:
            if not ended.done():
                await self._give_up(task, ended, min(WIND_UP_SECONDS, max(call.seconds, 1)))

    def stop(self) -> None:
        self._jobs.put_nowait(None)

    async def _give_up(self, task: asyncio.Task[None], ended: asyncio.Future[None], seconds: float) -> None:
        try:
            await asyncio.sleep(0)  # a job that was just queued must start, so that its coroutine is closed
            if not ended.done():
                task.cancel()
                await asyncio.wait([ended, task], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not ended.done():
                task.cancel()
                self.stop()
                self._task = None

    @staticmethod
    async def _serve(jobs: asyncio.Queue[Any]) -> None:
        while job := await jobs.get():
            call, awaitable, outcome, ended = job
            result, error = None, None
            try:
                result = await call.run_async(awaitable)
            except (Exception, asyncio.CancelledError) as raised:
                error = call.tamed(raised)
            settle(outcome, result, error)
            ended.set_result(None)
            if task := asyncio.current_task():
                task.uncancel()


def settle(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    """Hands over a call's outcome, unless the call was given up on."""
    if future.done():
        if asyncio.iscoroutine(result):
            result.close()
    elif error is not None:
        future.set_exception(error)
    else:
        future.set_result(result)


def _make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """Makes a task. In one that a user's code starts, `sys.exit` is an ordinary error, and the loop goes on."""
    if (call := current_call.get()) is None or not asyncio.iscoroutine(coroutine):
        return asyncio.Task(coroutine, loop=loop, **options)
    task = asyncio.Task(call.run_async(coroutine, own=False), loop=loop, **options)
    if hasattr(coroutine, "close"):
        task.add_done_callback(lambda _: coroutine.close())  # one that is cancelled at once never started
    return task


@functools.lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


@functools.cache
def _install_hooks() -> None:
    pid, real_exit = os.getpid(), os._exit
    start_thread, start_process = threading.Thread.start, multiprocessing.process.BaseProcess.start
    threads, processes = weakref.WeakSet[threading.Thread](), weakref.WeakSet[multiprocessing.process.BaseProcess]()

    def inside() -> bool:
        return current_call.get() is not None and os.getpid() == pid  # a forked child must still be able to exit

    def exit_call(status: int) -> NoReturn:
        if inside():
            raise SystemExit(status)
        real_exit(status)

    def start_as_daemon(thread: threading.Thread) -> None:
        if inside() and thread.ident is None:
            thread.daemon = True
            threads.add(thread)
        start_thread(thread)

    def start_and_note(process: multiprocessing.process.BaseProcess) -> None:
        start_process(process)
        if inside():
            processes.add(process)

    def leave_behind() -> None:
        """Runs before Python waits for executors' threads and for `multiprocessing`'s children."""
        if os.getpid() == pid:
            for process in list(processes):
                with contextlib.suppress(ValueError):  # it was closed
                    process.kill()
            for thread in list(threads):
                concurrent.futures.thread._threads_queues.pop(thread, None)  # type: ignore[attr-defined]

    os._exit = exit_call
    threading.Thread.start = start_as_daemon  # type: ignore[method-assign, assignment]
    multiprocessing.process.BaseProcess.start = start_and_note  # type: ignore[method-assign, assignment]
    threading._register_atexit(leave_behind)  # type: ignore[attr-defined]  # the last to register runs first
