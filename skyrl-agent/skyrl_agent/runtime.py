"""What an episode runs on: a thread for blocking calls, folders, a sandbox, and whatever else must be closed."""

import asyncio
import functools
import inspect
import logging
import math
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from skyrl_agent.deadline import to_the_end, within
from skyrl_gym.error import Error
from skyrl_gym.rollout import EnvThread, describe
from skyrl_gym.sandbox import Session, SessionSettings

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 300.0  # for each thing


class Runtime:
    """Owns the resources of an episode. However the episode ends, they are all closed, the newest first."""

    def __init__(self, sandbox: SessionSettings) -> None:
        self.sandbox = sandbox
        self.state: dict[str, Any] = {}  # for a task to pass things from `open` to `set_up` and `collect`
        self.opened = False
        self._workspace: Session | None = None
        self._kept_workspace: Session | None = None
        self._thread: EnvThread | None = None
        self._closers: list[Callable[[], Any]] = []
        self._kept, self._closed, self._lock = 0, False, threading.Lock()

    def on_close(self, closer: Callable[[], Any]) -> None:
        """Registers a clean-up function, which may be async.

        Work that was given up on may call this after the runtime has closed. Then `closer` runs at once, and an error
        is raised to stop that work.
        """
        with self._lock:
            if not self._closed:
                self._closers.append(closer)
                return
        if inspect.iscoroutine(closing := closer()):
            threading.Thread(target=asyncio.run, args=(closing,), daemon=True).start()
        raise Error("the runtime is closed")

    def new_folder(self) -> Path:
        parent = os.environ.get("SKYRL_WORKER_FOLDER")  # removed even if this process is killed
        folder = tempfile.TemporaryDirectory(prefix="skyrl-agent-", dir=parent, ignore_cleanup_errors=True)
        self.on_close(folder.cleanup)
        return Path(folder.name)

    def open_workspace(self, folder: Path | None, workdir: str = "/workspace", **changes: Any) -> Session:
        """Starts the sandbox that the tools work in. `changes` replace keys of the task file's `sandbox`.

        Among them may be a `machine`, as `Session` takes it.
        """
        machine = changes.pop("machine", None)
        self._workspace = Session(self.sandbox.model_copy(update=changes), folder, workdir, machine)
        self.on_close(self._workspace.close)
        return self._workspace

    def workspace(self) -> Session:
        """Returns the sandbox that the task opened, or else opens an empty one. It may block."""
        return self._workspace or self.open_workspace(self.new_folder())

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function that may block or be async. Blocking calls share one thread."""
        if self._closed:
            raise Error("the runtime is closed")
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        self._thread = self._thread or EnvThread(math.inf)
        return await _on_thread(self._thread, functools.partial(function, *arguments))

    def keep(self) -> None:
        """Marks the resources held so far as reusable, so that `reset` does not close them."""
        self.opened, self._kept, self._kept_workspace = True, len(self._closers), self._workspace

    async def reset(self) -> None:
        await self._close_down_to(self._kept)
        self._workspace = self._kept_workspace

    async def close(self) -> None:
        with self._lock:
            self._closed = True
        try:
            await self._close_down_to(0)
        finally:
            if self._thread is not None:
                self._thread.stop()

    async def _close_down_to(self, kept: int) -> None:
        if len(self._closers) > kept:
            await to_the_end(self._close_each(kept))

    async def _close_each(self, kept: int) -> None:
        while len(self._closers) > kept:
            thread = EnvThread(math.inf)  # not the episode's, which may be stuck in the very thing to be closed
            try:
                await within(CLOSE_SECONDS, "closing", _on_thread(thread, self._closers.pop()))
            except Exception as error:
                logger.warning("cleaning up after an episode failed: %s", describe(error))
            finally:
                thread.stop()


async def _on_thread(thread: EnvThread, function: Callable[[], Any]) -> Any:
    result = await thread.submit(function)
    return await result if inspect.isawaitable(result) else result
