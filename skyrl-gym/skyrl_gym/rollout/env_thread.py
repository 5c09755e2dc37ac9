"""Calling an environment under a deadline, whether its methods block or are async."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import math
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from skyrl_gym.isolation.call import Call, DeadlineError, current_call
from skyrl_gym.isolation.containment import OneTask, settle, watched

type _Job = tuple[Callable[[], Any], asyncio.Future[Any]]


class EnvThread:
    """Runs all the blocking calls of an episode on one thread, each under a deadline.

    It is one thread because things like SQLite connections are tied to the thread that made them.

    Python cannot kill a thread. One that misses its deadline is left behind as a daemon, so the process can still
    exit, and it runs the calls that are queued behind it (`close`) if it ever wakes.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self._task = timeout, OneTask()
        self._context = contextvars.copy_context()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._submitted = self._ended = 0
        threading.Thread(target=self._serve, name="skyrl-gym environment", daemon=True).start()

    @property
    def stuck(self) -> bool:
        """Whether the last blocking call was given up on."""
        return self._ended < self._submitted

    async def call(self, name: str, function: Callable[[], Any]) -> Any:
        with watched(f"{name} did not return within {self._timeout:g} s", self._timeout) as call:
            result = await self._blocking_part(call, function)
            return await self._task.run(call, result) if inspect.isawaitable(result) else result

    def submit(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        return self._submit(current_call.get() or Call("the call was stopped", math.inf), function)

    def stop(self) -> None:
        self._jobs.put(None)
        self._task.stop()

    async def _blocking_part(self, call: Call, function: Callable[[], Any]) -> Any:
        return await call.wait(self._submit(call, function))

    def _submit(self, call: Call, function: Callable[[], Any]) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self._submitted += 1
        self._jobs.put((functools.partial(self._context.run, call.run, function), future))
        return future

    def _serve(self) -> None:
        while job := self._jobs.get():
            function, future = job
            result, error = None, None
            try:
                result = function()
            except BaseException as raised:
                error = raised
            self._ended += 1
            with contextlib.suppress(RuntimeError):  # the loop closed while we were stuck
                future.get_loop().call_soon_threadsafe(settle, future, result, error)


class NoThread(EnvThread):
    """Calls an environment on the event loop, with no thread."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._task = timeout, OneTask()
        self._submitted = self._ended = 0

    def stop(self) -> None:
        self._task.stop()

    async def _blocking_part(self, call: Call, function: Callable[[], Any]) -> Any:
        return call.run(function)


async def within(seconds: float, complaint: str, awaitable: Awaitable[Any]) -> Any:
    deadline = asyncio.timeout(seconds)
    try:
        async with deadline:
            return await awaitable
    except TimeoutError:
        if deadline.expired():
            raise DeadlineError(f"{complaint} within {seconds:g} s") from None
        raise
