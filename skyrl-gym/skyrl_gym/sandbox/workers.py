"""Runs our own functions on a model's text, in worker processes that can be killed.

A signal cannot time out a call on any thread but the main one, and nothing stops a thread inside SymPy or SQLite.
"""

import atexit
import contextlib
import importlib
import json
import os
import resource
import select
import signal
import subprocess
import sys
import threading
from typing import Any

from skyrl_gym.error import GradingError

_MEMORY = 2 * 2**30  # bytes, for each worker
_START_SECONDS = 120.0
_CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_CORE_COUNT = max(1, _CORE_COUNT // int(os.environ.get("SKYRL_WORKER_COUNT", 1)))  # environment workers share them

CORES = threading.BoundedSemaphore(_CORE_COUNT)
"""Held by whatever runs under a time limit, so that a large batch cannot make right answers late."""


class WorkerTimeout(GradingError):
    """The call passed its time limit, and its process was killed."""


class WorkerPool:
    """Calls `module:function` in worker processes, with JSON arguments and a time limit.

    A worker starts when needed, and serves call after call.
    """

    def __init__(self, function: str, size: int = min(_CORE_COUNT, 8)) -> None:
        self._function, self._turns = function, threading.BoundedSemaphore(size)
        self._idle: list[subprocess.Popen[bytes]] = []
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._idle.clear)

    def call(self, *arguments: Any, timeout: float) -> Any:
        with self._turns, CORES:
            worker = self._take()
            try:
                assert worker.stdin is not None
                worker.stdin.write(json.dumps([timeout, arguments]).encode() + b"\n")
                worker.stdin.flush()
                result = self._receive(worker, timeout)
            except BaseException:
                _kill(worker)
                raise
            self._idle.append(worker)
            return result

    def close(self) -> None:
        while self._idle:
            _kill(self._idle.pop())

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _kill(worker)
            return worker
        code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({self._function!r})"
        pipe = subprocess.PIPE
        worker = subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe, start_new_session=True)
        try:
            self._receive(worker, _START_SECONDS)
        except BaseException as error:
            _kill(worker)
            if isinstance(error, GradingError):
                raise GradingError(f"a worker did not start: {error}") from None
            raise
        return worker

    def _receive(self, worker: subprocess.Popen[bytes], timeout: float) -> Any:
        assert worker.stdout is not None
        waiting = select.poll()
        waiting.register(worker.stdout, select.POLLIN)
        if not waiting.poll(timeout * 1000):
            raise WorkerTimeout(f"{self._function} did not return within {timeout:g} s")
        if not (line := worker.stdout.readline()).endswith(b"\n"):
            raise GradingError(f"the process of {self._function} died")
        result, error = json.loads(line)
        if error:
            raise GradingError(f"{self._function} raised {error}")
        return result


def _kill(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


def serve(reference: str) -> None:
    """Runs a worker's main loop. It ends when its input does, and so with the process that started it."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    module, _, name = reference.partition(":")
    function = getattr(importlib.import_module(module), name)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses it
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    print("[null, null]", file=replies)
    for line in sys.stdin:
        timeout, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, timeout + 5)  # ends an endless job whose caller was killed
        try:
            reply = json.dumps([function(*arguments), None])
        except Exception as error:
            reply = json.dumps([None, f"{type(error).__name__}: {error}"[:500]])
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(reply, file=replies)
