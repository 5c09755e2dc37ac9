"""Calling an environment under a deadline, whether its methods block or are async."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any

type _Call = tuple[Callable[[], Any], asyncio.Future[Any]]


class DeadlineError(Exception):
    """A call took too long. Not a `TimeoutError`, which the environment itself may raise."""


class EnvThread:
    """Runs all the blocking calls of an episode on one thread, each under a deadline.

    It is one thread because things like SQLite connections are tied to the thread that made them.

    Python cannot stop a thread. One that misses its deadline is left behind as a daemon, so the process can still
    exit, and it runs the calls that are queued behind it (`close`) if it ever wakes.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._context = contextvars.copy_context()
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._last: asyncio.Future[Any] | None = None
        threading.Thread(target=self._serve, name="skyrl-gym environment", daemon=True).start()

    @property
    def stuck(self) -> bool:
        """Whether the last blocking call was given up on."""
        return self._last is not None and self._last.cancelled()

    async def call(self, name: str, function: Callable[[], Any]) -> Any:
        async def call_and_await() -> Any:
            self._last = self.submit(function)
            result = await self._last
            return await result if inspect.isawaitable(result) else result

        return await within(self._timeout, f"{name} did not return", call_and_await())

    def submit(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self._calls.put((functools.partial(self._context.run, function), future))
        return future

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            function, future = call
            result, error = None, None
            try:
                result = function()
            except (SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError) as raised:
                error = RuntimeError(f"the environment raised {raised!r}")  # these would end the caller's event loop
            except Exception as raised:
                error = raised  # type: ignore[assignment]
            with contextlib.suppress(RuntimeError):  # the loop closed while we were stuck
                future.get_loop().call_soon_threadsafe(_settle, future, result, error)


class NoThread(EnvThread):
    """Calls an environment that never blocks directly, with no thread. Only what it awaits needs a deadline."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._last = timeout, None

    async def call(self, name: str, function: Callable[[], Any]) -> Any:
        result = function()
        if not hasattr(result, "__await__"):
            return result
        return await within(self._timeout, f"{name} did not return", result)

    def stop(self) -> None:
        """There is nothing to stop."""


async def within(seconds: float, complaint: str, awaitable: Awaitable[Any]) -> Any:
    deadline = asyncio.timeout(seconds)
    try:
        async with deadline:
            return await awaitable
    except TimeoutError:
        if deadline.expired():
            raise DeadlineError(f"{complaint} within {seconds:g} s") from None
        raise


def _settle(future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
    if future.done():
        if inspect.iscoroutine(result):
            result.close()
    elif error is not None:
        future.set_exception(error)
    else:
        future.set_result(result)
