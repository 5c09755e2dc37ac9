"""The program of a worker process. It holds objects, and calls their methods when the run asks.

The methods are coroutines that keep their own deadlines. What they cannot survive, the run sees from outside.
"""

import asyncio
import collections
import contextlib
import contextvars
import faulthandler
import logging
import math
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skyrl_gym.envs.loading import load_module
from skyrl_gym.envs.registration import registry
from skyrl_gym.error import Error
from skyrl_gym.isolation import wire
from skyrl_gym.isolation.call import Call, DeadlineError, label_calls
from skyrl_gym.isolation.stacks import describe
from skyrl_gym.isolation.watchdog import WATCHDOG
from skyrl_gym.streams import lasting_output

logger = logging.getLogger(__name__)

SHOW_STACK = signal.SIGUSR1
REGISTERED_BY_IMPORTS: set[str] = set()  # environments' ids

_BUSY_SHARE = 0.1  # of a core, above which a late call may have been kept from running
_SURVEY_SECONDS = 0.5  # so that a thousand late calls do not each look at all the others
_SWITCH_SECONDS = 0.001  # a thread that spins delays every other by this much for each system call


@dataclass
class _Object:
    context: contextvars.Context = field(default_factory=contextvars.Context)
    value: Any = None
    task: asyncio.Task[None] | None = None


class _Server:
    def __init__(self, channel: socket.socket, imports: Sequence[str]) -> None:
        self._channel, self._imports, self._folder = channel, imports, os.getcwd()
        self._loop, self._open = asyncio.new_event_loop(), True
        self._received, self._inbox = bytearray(), collections.deque[tuple[Any, ...]]()
        self._makers: dict[int, Callable[[], Any] | str] = {}  # or why there is none
        self._objects: dict[int, _Object] = {}
        self._surveyed, self._slow_places, self._stuck_places = -math.inf, set[str](), set[str]()

    def run(self) -> None:
        with contextlib.suppress(Error):  # it is raised again for each object
            self._import_all()
        asyncio.set_event_loop(self._loop)
        self._loop.add_reader(self._channel, self._read)
        self._loop.call_soon(self._report_stuck_threads)
        while self._open:
            try:
                self._loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as raised:
                logger.warning("a callback of an environment raised %r", raised)
            if self._inbox and self._inbox[0][0] == "load":  # outside the loop, since a module may call asyncio.run
                self._load(*self._inbox.popleft()[1:])
            self._loop.call_soon(self._dispatch)

    def _read(self) -> None:
        try:
            chunk = self._channel.recv(wire.READ_BYTES)
        except ConnectionError:
            chunk = b""
        if not chunk:
            self._open = False
            self._loop.stop()
        self._received += chunk
        self._inbox += wire.take_messages(self._received)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._inbox:
            if self._inbox[0][0] == "load":
                return self._loop.stop()
            match self._inbox.popleft():
                case "call", number, owner, key, method, arguments:
                    if (held := self._objects.get(owner)) is None:
                        held = self._objects[owner] = _Object()
                        held.context.run(label_calls, owner)
                    answering = self._answer(number, held, held.task, key, method, arguments)
                    held.task = asyncio.Task(answering, loop=self._loop, context=held.context)
                case "cancel", owner if owner in self._objects and (task := self._objects[owner].task):
                    self._loop.call_soon(task.cancel)  # once it has started
                case "forget", owner:
                    self._objects.pop(owner, None)
                case ("ping",):
                    self._send("pong")

    def _import_all(self) -> None:
        before = dict(registry)
        for name in self._imports:
            load_module(name)
        REGISTERED_BY_IMPORTS.update(name for name, spec in registry.items() if before.get(name) is not spec)

    def _load(self, key: int, recipe: bytes, search_path: list[str]) -> None:
        def prepare() -> Callable[[], Any]:
            os.chdir(self._folder)
            sys.path += [entry for entry in search_path if entry not in sys.path]
            self._import_all()
            return pickle.loads(recipe)()

        try:  # as a call, so that the watchdog gives the others their time back
            self._makers[key] = Call("importing took too long", math.inf).run(prepare)
        except Exception as error:
            self._makers[key] = describe(error)
        self._send("loaded")

    async def _answer(
        self, number: int, held: _Object, before: asyncio.Task[None] | None, key: int, method: str, arguments: bytes
    ) -> None:
        if before is not None and not before.done():  # it was cancelled, and winds up
            await asyncio.wait([before])
        started, cpu_before = time.monotonic(), time.process_time()
        answer: tuple[str, Any]
        try:
            if isinstance(make := self._makers[key], str):
                raise Error(make)
            held.value = make() if held.value is None else held.value
            answer = "result", _packed(await getattr(held.value, method)(*pickle.loads(arguments)))
        except DeadlineError as error:
            busy = time.process_time() - cpu_before > _BUSY_SHARE * (time.monotonic() - started)
            answer = "late", (str(error), error.place, self._hindrance(error.place, busy))
        except asyncio.CancelledError:
            answer = "error", (Error, "the call was cancelled in its worker")
        except Exception as error:
            answer = "error", (_own_class(error), describe(error))
        self._send("answer", number, *answer)

    def _hindrance(self, place: str, busy: bool) -> str | None:
        """How a late call may be the victim of another that is slow or stuck, if at all.

        That one may have taken the `processor`, or be in another `place`, holding a lock that this one waits for.
        """
        now = self._loop.time()
        if now > self._surveyed + _SURVEY_SECONDS:
            self._surveyed, self._slow_places = now, WATCHDOG.slow_places(now)
        others, self._stuck_places = self._slow_places | self._stuck_places, self._stuck_places | {place}
        return "processor" if busy and others else "place" if others - {place} else None

    def _report_stuck_threads(self) -> None:
        """Tells of a call that was cancelled before its deadline, and never came back."""
        if WATCHDOG.holds_a_stuck_thread():
            self._send("stuck")
        else:
            self._loop.call_later(1.0, self._report_stuck_threads)

    def _send(self, *message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # the next read shows that the run has gone
            self._channel.sendall(wire.encode(*message))


def _packed(result: Any) -> bytes:
    try:
        packed = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise Error(f"what it returned cannot leave its worker process: {error}") from error
    if len(packed) > wire.MAX_RESULT_BYTES:
        raise Error(f"what it returned is over {wire.MAX_RESULT_BYTES >> 20} MiB")
    return packed


def _own_class(error: Exception) -> type[Error]:
    """The nearest of our errors, which the run can make again from a message alone."""
    ours = (kind for kind in type(error).__mro__ if issubclass(kind, Error) and kind.__module__.startswith("skyrl_"))
    return next((kind for kind in ours if kind.__init__ is Exception.__init__), Error)


class _Printable(logging.Formatter):
    """Blanks control characters, so that a model's text in a message cannot steer the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        text = f"{record.levelname.lower()}: {record.getMessage()}"
        return "".join(one if one.isprintable() or one == "\n" else " " for one in text)


def serve(descriptor: int, stack_file: str, imports: Sequence[str]) -> None:
    os.set_inheritable(descriptor, False)
    stacks = os.open(stack_file, os.O_WRONLY | os.O_APPEND)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(SHOW_STACK, stacks, all_threads=False)
    with contextlib.suppress(OSError):  # if the machine runs out of memory, this is the process to lose
        Path("/proc/self/oom_score_adj").write_text("1000")
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable())
    for package in map(logging.getLogger, ("skyrl_gym", "skyrl_agent")):
        package.handlers, package.propagate = [handler], False
    sys.setswitchinterval(_SWITCH_SECONDS)
    WATCHDOG.supervised = True
    channel = socket.socket(fileno=descriptor)
    os.register_at_fork(after_in_child=channel.close)
    with lasting_output():  # it shares the run's, whose reader may go first
        _Server(channel, imports).run()
