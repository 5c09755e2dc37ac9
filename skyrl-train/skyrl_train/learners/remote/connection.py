"""The way to one group of ranks, which notices when they are gone."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import httpx
from torch import Tensor

from skyrl_train.error import CheckpointError, ConfigError, LearnerLost, ModelError, TrainingError
from skyrl_train.learners.remote import wire
from skyrl_train.serving import authorization

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
SILENT_SECONDS = 40.0  # without an answer to /health, after which the ranks count as lost
CAUSE_SECONDS = 5.0  # to learn why, once they are
_ERRORS = {error.__name__: error for error in (CheckpointError, ConfigError, ModelError, TrainingError, OSError)}


class Connection:
    def __init__(
        self, url: str, key: str | None, timeout: float, ended: Callable[[], str | None] | None = None
    ) -> None:
        """`ended` tells how a rank ended, if we started them."""
        self._url, self._timeout, self._ended = url.rstrip("/"), timeout, ended
        limits = httpx.Limits(max_keepalive_connections=0)  # a call cannot be repeated, so none meets a stale one
        self._http = httpx.Client(base_url=self._url, headers=authorization(key), limits=limits, trust_env=False)
        self._run, self._closed = secrets.token_hex(8), threading.Event()
        self._loss: str | None = None
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self.peak_memory_gb = 0.0

    def wait_until_up(self, seconds: float) -> dict[str, Any]:
        """What the server says of itself."""
        started, said = time.monotonic(), False
        while (about := self._health()) is None:
            self.check()
            if (waited := time.monotonic() - started) > seconds:
                raise LearnerLost(f"no trainer answered at {self._url} in {seconds:g} s (placement.start_timeout)")
            if waited > 2 and self._ended is None and not said:
                logger.info("waiting for `skyrl-train trainer` at %s", self._url)
                said = True
            time.sleep(POLL_SECONDS)
        if about.get("protocol") != wire.PROTOCOL_VERSION:
            raise ConfigError(f"{self._url} is not a `skyrl-train trainer` of this release")
        if self._watcher.ident is None:
            self._watcher.start()
        return about

    def check(self) -> None:
        if loss := self._loss or self._ended and self._ended():
            raise LearnerLost(loss)

    def call(self, method: str, tensors: dict[str, Tensor] | None = None, **fields: Any) -> wire.Message:
        self.check()
        body = wire.encode({"method": method, "run": self._run, **fields}, tensors)
        reply: Future[httpx.Response] = Future()  # on a thread of its own, since a lost machine closes no socket
        threading.Thread(target=self._post, args=(body, reply), daemon=True).start()
        while not wait([reply], POLL_SECONDS).done:
            self.check()
        if isinstance(error := reply.exception(), httpx.ReadTimeout):
            self._loss = f"the learners' {method} took over {self._timeout:g} s (trainer.placement.call_timeout)"
        elif error is not None:
            self._lose(f"broke off during {method}")
        if error is not None:
            raise LearnerLost(self._loss) from error
        message = wire.decode(_content(reply.result()))
        self.peak_memory_gb = message.fields.get("peak_memory_gb", self.peak_memory_gb)
        return message

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def _post(self, body: bytes, reply: Future[httpx.Response]) -> None:
        try:
            headers = {"content-type": "application/octet-stream"}
            reply.set_result(self._http.post("/call", content=body, headers=headers, timeout=self._timeout))
        except Exception as error:
            reply.set_exception(error)

    def _health(self) -> dict[str, Any] | None:
        try:
            response = self._http.get("/health", timeout=10)
        except httpx.TransportError:
            return None
        if response.status_code == 401:
            _content(response)
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            return {}

    def _watch(self) -> None:
        heard = time.monotonic()
        while not self._closed.wait(4 * POLL_SECONDS) and time.monotonic() - heard < SILENT_SECONDS:
            try:
                heard = time.monotonic() if self._health() else heard
            except (RuntimeError, ConfigError):  # we were closed, or another server has the port now
                break
        if not self._closed.is_set():
            self._lose("stopped answering")

    def _lose(self, how: str) -> None:
        deadline = time.monotonic() + CAUSE_SECONDS
        while self._ended is not None and not self._ended() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        known = self._ended and self._ended()
        self._loss = self._loss or known or f"the trainer at {self._url} {how}; its own output has the cause"


def _content(response: httpx.Response) -> bytes:
    if response.is_success:
        return response.content
    try:
        kind, message = response.json()["kind"], response.json()["message"]
    except (ValueError, KeyError, TypeError):
        kind, message = f"status {response.status_code}", response.text[:200]
    raise _ERRORS[kind](message) if kind in _ERRORS else TrainingError(f"a learner failed: {kind}: {message}")
