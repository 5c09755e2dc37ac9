"""Calls a policy, reference or critic whose ranks are in other processes, and notices when they are gone."""

import functools
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from skyrl_gym.http import HttpClient, NoAnswer, Response
from skyrl_train.compute import finished, in_thread
from skyrl_train.error import CheckpointError, ConfigError, LearnerLost, ModelError, TrainingError
from skyrl_train.learners.base import Example, ForwardOutput, Objective, Share
from skyrl_train.learners.dealer import Dealer
from skyrl_train.learners.remote import share_files, wire
from skyrl_train.serving import authorization
from skyrl_train.weight_sync.base import Message

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
SILENT_SECONDS = 40.0  # without an answer to /health, after which the ranks count as lost
CAUSE_SECONDS = 5.0  # to learn why, once they are
_ERRORS = {error.__name__: error for error in (CheckpointError, ConfigError, ModelError, TrainingError, OSError)}
_ERRORS |= dict.fromkeys(("DistError", "DistBackendError", "DistNetworkError", "DistStoreError"), LearnerLost)


class Connection:
    def __init__(
        self, url: str, key: str | None, timeout: float, ended: Callable[[], str | None] | None = None
    ) -> None:
        """`ended` tells how a rank ended, if we started them."""
        self._url, self.timeout, self._ended = url.rstrip("/"), timeout, ended
        # A call cannot be repeated, so none may meet a connection that has gone stale.
        headers = {**authorization(key), "connection": "close", "content-type": "application/octet-stream"}
        self._http = HttpClient(wire.MAX_MESSAGE_BYTES, headers=headers)
        self._run, self._closed = secrets.token_hex(8), threading.Event()
        self._loss: str | None = None
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self.peak_memory_gb = 0.0

    def wait_until_up(self, seconds: float) -> dict[str, Any]:
        """Waits for the server to answer, and returns what it says of itself."""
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
        if self._closed.is_set():
            raise LearnerLost("the run has given up these ranks")
        if loss := self._loss or self._ended and self._ended():
            raise LearnerLost(loss)

    def call(self, method: str, **fields: Any) -> wire.Message:
        self.check()
        body = wire.encode({"method": method, "run": self._run, **fields})
        # On a thread of its own, since a lost machine closes no socket.
        reply = in_thread(self._http.call, "POST", f"{self._url}/call", timeout=self.timeout, content=body)
        while not wait([reply], POLL_SECONDS).done:
            self.check()
        if isinstance(error := reply.exception(), NoAnswer) and error.timed_out:
            raise self.overdue(method) from error
        if error is not None:
            self._lose(f"broke off during {method}")
            raise LearnerLost(self._loss) from error
        message = wire.decode(_content(reply.result()))
        self.peak_memory_gb = message.fields.get("peak_memory_gb", self.peak_memory_gb)
        return message

    def overdue(self, method: str) -> LearnerLost:
        """Gives the ranks up, since a call has passed its deadline."""
        self._loss = f"the learners' {method} took over {self.timeout:g} s (trainer.placement.call_timeout)"
        return LearnerLost(self._loss)

    def close(self) -> None:
        self._closed.set()

    def _health(self) -> dict[str, Any] | None:
        try:
            response = self._http.call("GET", f"{self._url}/health", timeout=10)
        except NoAnswer:
            return None
        if response.status == 401:
            _content(response)
        try:
            return dict(json.loads(response.content))
        except (ValueError, TypeError):
            return {}

    def _watch(self) -> None:
        heard = time.monotonic()
        while not self._closed.wait(4 * POLL_SECONDS) and time.monotonic() - heard < SILENT_SECONDS:
            try:
                heard = time.monotonic() if self._health() else heard
            except ConfigError:  # another server has the port now
                break
        if not self._closed.is_set():
            self._lose("stopped answering")

    def _lose(self, how: str) -> None:
        deadline = time.monotonic() + CAUSE_SECONDS
        while self._ended is not None and not self._ended() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        known = self._ended and self._ended()
        self._loss = self._loss or known or f"the trainer at {self._url} {how}; its own output has the cause"


def _content(response: Response) -> bytes:
    if response.status == 200:
        return response.content
    try:
        failure = json.loads(response.content)
        kind, message = failure["kind"], failure["message"]
    except (ValueError, KeyError, TypeError):
        kind, message = f"status {response.status}", response.content[:200].decode(errors="replace")
    raise _ERRORS[kind](message) if kind in _ERRORS else TrainingError(f"a learner failed: {kind}: {message}")


class RemoteLearner:
    """A learner whose ranks are in other processes.

    Its weights never come here: `send` has the ranks pass them to the engines. They write their folders, too.
    """

    def __init__(self, connection: Connection, role: str, dealer: Dealer, folder: Path) -> None:
        """`folder` is the run's, through which the ranks get their shares."""
        self._connection, self._role, self._dealer, self._folder = connection, role, dealer, folder
        self.cost, self.updates = dealer.cost, 0

    def forward(self, examples: Sequence[Example], temperature: float) -> ForwardOutput:
        return self._dealer.forward(examples, functools.partial(self._pass, "forward", temperature=temperature))

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> ForwardOutput:
        named = wire.OBJECTIVE.dump_python(objective, mode="json")
        train = functools.partial(self._pass, "forward_backward", objective=named)
        if self._role == "critic":
            return self._dealer.train_critic(examples, objective, train)
        score = functools.partial(self._pass, "forward", temperature=objective.temperature)
        return self._dealer.train_policy(examples, objective, score, train)

    def _pass(self, method: str, shares: list[Share], **fields: Any) -> ForwardOutput:
        with share_files.handed_out(self._folder, shares, trains=method == "forward_backward") as handout:
            totals = self._call(method, handout=handout, **fields)
            return wire.unpack_pass(totals, share_files.read_scores(handout))

    def optim_step(self, lr: float) -> float | None:
        self.updates += 1  # if the call fails, some ranks may have stepped
        return self._call("optim_step", lr=lr)

    def save(self, folder: Path, *, background: bool = False) -> Future[None]:
        self._call("save", folder=str(folder.absolute()), background=background)
        return in_thread(self._until_saved) if background else finished()

    def _until_saved(self) -> None:
        """Asks between the run's own calls, since the ranks take one at a time."""
        deadline, pause = time.monotonic() + self._connection.timeout, 0.02
        while not self._connection.call("saved", role=self._role).fields["answer"]:
            if time.monotonic() > deadline:
                raise self._connection.overdue("save")
            time.sleep(pause := min(2 * pause, 4 * POLL_SECONDS))

    def load(self, folder: Path) -> None:
        self._call("load", folder=str(folder.absolute()))

    def export(self, folder: Path) -> None:
        self._call("export", folder=str(folder.absolute()))

    def send(self, order: Message) -> Message:
        return self._call("send", order=order)

    def _call(self, method: str, **fields: Any) -> Any:
        reply = self._connection.call(method, role=self._role, **fields)
        self.updates = reply.fields["updates"]
        return reply.fields["answer"]
