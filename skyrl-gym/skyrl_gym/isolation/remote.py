"""An object in a worker process, which is built again from its past calls if that process is lost."""

import contextlib
import math
import pickle
import time
from dataclasses import dataclass
from typing import Any

from skyrl_gym.error import Error
from skyrl_gym.isolation.call import DeadlineError, deadlines_paused
from skyrl_gym.isolation.pool import Workers
from skyrl_gym.isolation.worker import Lost, Tenant, Worker

MAX_ATTEMPTS = 20
_MAX_DEADLINES = 3  # that a call may miss while others are stuck beside it, before that counts as its own fault


class Diverged(Exception):
    """An object lost its worker, and its past calls give other results on a new one. Start its work again."""


@dataclass(frozen=True)
class _Request:
    name: str
    timeout: float
    method: str
    arguments: bytes


class Remote:
    """An object that lives in a worker, whose async methods are called one at a time.

    `recipe` is a pickled function. Each worker runs it once, and it returns the function that makes such an object.
    `attempt` counts the times that the object's work was started, since `Diverged` asks for that.
    """

    def __init__(self, workers: Workers, recipe: bytes, attempt: int = 1) -> None:
        self.seconds_lost = 0.0  # to workers that were killed, and to catching up on new ones
        self._workers, self._tenant, self._attempt = workers, Tenant(recipe), attempt
        self._past: list[tuple[_Request, bytes]] = []

    async def call(self, name: str, timeout: float, method: str, *arguments: Any) -> Any:
        """Calls a method, which must raise `DeadlineError` by itself after `timeout` seconds. Errors call it `name`.

        If another's fault ends the worker, the call is made again on a new one, after all the earlier calls.
        """
        request, tenant = _Request(name, timeout, method, _packed(name, arguments)), self._tenant
        tenant.company = None if self._attempt == 1 else math.inf  # away from the new work that keeps breaking workers
        tenant.stuck_at, tenant.suspected, tenant.losses, tenant.failed_starts = None, False, 0, 0
        self._workers._attach()
        late = 0
        with deadlines_paused():
            while True:
                started = time.monotonic()
                with contextlib.suppress(Lost):
                    kind, value = await self._try(request)
                    if kind != "hindered" or (late := late + 1) == _MAX_DEADLINES:
                        break
                    with contextlib.suppress(Error):
                        await self.close(name, timeout)
                    tenant.company = tenant.company or math.inf
                self.seconds_lost += time.monotonic() - started
        if kind == "result":
            self._past.append((request, value))
        return _unpacked(name, kind, value)

    def forget_calls(self, keep: int) -> None:
        """Declares that all but the first `keep` calls have left no trace, so that they need not be made again."""
        del self._past[keep:]

    async def close(self, name: str, timeout: float) -> Any:
        """Calls the object's `close`, and drops the object. If it was lost with its worker, this returns None."""
        if (worker := self._tenant.worker) is None:
            return None
        self._workers._attach()
        try:
            with deadlines_paused():
                return _unpacked(name, *await self._send(worker, _Request(name, timeout, "close", pickle.dumps(()))))
        except Lost:
            return None
        finally:
            worker.dismiss(self._tenant)

    def close_later(self) -> None:
        """The same without waiting, for a `close` that runs none of a user's code."""
        if (worker := self._tenant.worker) is not None:
            worker.post(self._tenant, "close", pickle.dumps(()))
            worker.dismiss(self._tenant)

    async def _try(self, request: _Request) -> tuple[str, Any]:
        if (worker := self._tenant.worker) is not None:
            return await self._send(worker, request)
        started, worker = time.monotonic(), await self._workers._place(self._tenant)
        try:
            same = True
            for earlier, result in self._past:
                kind, value = await self._send(worker, earlier)
                if not (same := same and kind == "result" and _equal(value, result)) and not self._tenant.suspected:
                    raise self._divergence(request)
            caught_up = time.monotonic()
            answer = await self._send(worker, request)  # a suspect goes on even so: it may be the one that kills
            if not same:
                raise self._divergence(request)
            self.seconds_lost += caught_up - started
            return answer
        finally:
            worker.on_trial.discard(self._tenant)

    async def _send(self, worker: Worker, request: _Request) -> tuple[str, Any]:
        return await worker.call(self._tenant, request.name, request.timeout, request.method, request.arguments)

    def _divergence(self, request: _Request) -> Exception:
        if self._attempt < MAX_ATTEMPTS:
            return Diverged()
        return Error(f"{request.name} lost its worker process in {MAX_ATTEMPTS} attempts, and its calls do not repeat")


def _packed(name: str, arguments: tuple[Any, ...]) -> bytes:
    try:
        return pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise Error(f"the arguments of {name} cannot be sent to a worker process: {error}") from error


def _unpacked(name: str, kind: str, value: Any) -> Any:
    if kind == "error":
        raise value[0](value[1])
    if kind != "result":
        raise DeadlineError(value)
    try:
        return pickle.loads(value)
    except Exception as error:
        raise Error(f"what {name} returned cannot be read outside its worker process: {error}") from error


def _equal(first: bytes, second: bytes) -> bool:
    """Whether two pickles hold equal values. Their bytes may differ, since they depend on which objects are shared."""
    with contextlib.suppress(Exception):
        return first == second or bool(pickle.loads(first) == pickle.loads(second))
    return False
