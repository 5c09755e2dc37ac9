"""A worker process as the run sees it: its socket, its memory, its stacks, and how it ended."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from skyrl_gym.isolation import stacks, wire
from skyrl_gym.isolation.server import SHOW_STACK

_PROGRAM = (
    "import json, sys; sys.path[:], sys.argv[:], *arguments = json.loads(sys.argv[1]); "
    "from skyrl_gym.isolation.server import serve; serve(*arguments)"
)
# It waits on a pipe that only we write to. However we die, that closes, even while the worker is frozen.
_LIFELINE = 'read _; kill -9 "-$1"; rm -rf "$2"'
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class WorkerProcess:
    """It has a session of its own, so that Ctrl-C reaches only the run, and so that its children die with it."""

    def __init__(self, imports: Sequence[str], siblings: int, working_folder: str) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="skyrl-worker-"))
        self._folder.chmod(0o711)  # a sandbox may run as another user
        self._stack_file, self._stacks_read = self._folder / "stacks", 0
        self._stack_file.touch(0o600)
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._received, self._unsent = bytearray(), bytearray()
        self._loop: asyncio.AbstractEventLoop | None = None
        arguments = [[*map(str, sys.path)], sys.argv, theirs.fileno(), str(self._stack_file), [*imports]]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _PROGRAM, json.dumps(arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=working_folder,
                env={**os.environ, "SKYRL_WORKER_FOLDER": str(self._folder), "SKYRL_WORKER_COUNT": str(siblings)},
                start_new_session=True,
            )
        self._lifeline = subprocess.Popen(
            ["/bin/sh", "-c", _LIFELINE, "lifeline", str(self._process.pid), str(self._folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._memory: int | None = None
        with contextlib.suppress(OSError):
            self._memory = os.open(f"/proc/{self._process.pid}/statm", os.O_RDONLY)

    def attach(self, loop: asyncio.AbstractEventLoop, on_readable: Callable[[], None]) -> None:
        self._detach()
        self._loop = loop
        loop.add_reader(self._socket, on_readable)
        if self._unsent:
            loop.add_writer(self._socket, self._flush)

    def send(self, *message: Any) -> None:
        """Queues a message. All those of one turn of the event loop leave together."""
        assert self._loop is not None
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += wire.encode(*message)

    def receive(self) -> list[tuple[Any, ...]] | None:
        """The messages that have come, or None once the worker has closed its end."""
        try:
            while len(chunk := self._socket.recv(wire.READ_BYTES)) == wire.READ_BYTES:
                self._received += chunk
        except BlockingIOError:
            return wire.take_messages(self._received)
        except ConnectionError:
            chunk = b""
        self._received += chunk
        messages = wire.take_messages(self._received)
        return messages if chunk or messages else None

    def memory_bytes(self) -> int:
        """Its resident memory, without mapped files. It is 0 where there is no /proc."""
        if self._memory is not None:
            with contextlib.suppress(OSError, ValueError):
                _, resident, shared, *_ = os.pread(self._memory, 256, 0).split()
                return (int(resident) - int(shared)) * _PAGE_BYTES
        return 0

    def cpu_ticks(self) -> dict[int, int]:
        """The CPU time of each of its threads, by the thread's id."""
        ticks = {}
        for file in Path(f"/proc/{self._process.pid}/task").glob("*/stat"):
            with contextlib.suppress(OSError, IndexError):
                fields = file.read_text().rpartition(")")[2].split()
                ticks[int(file.parent.name)] = int(fields[11]) + int(fields[12])
        return ticks

    def ask_for_stack(self, ticks_before: Mapping[int, int]) -> None:
        """Has the thread that froze it write its stack: the only one that computes, or else the event loop's."""
        used = [(ticks - ticks_before.get(thread, 0), thread) for thread, ticks in self.cpu_ticks().items()]
        (second, _), (first, busiest) = sorted([(0, 0), (0, 0), *used])[-2:]
        with contextlib.suppress(ProcessLookupError):  # Linux gives a signal for a thread's id to that thread
            os.kill(busiest if first >= max(2, 3 * second) else self._process.pid, SHOW_STACK)

    def read_stack(self) -> tuple[int | None, str]:
        """The object and the place in the stack that it has written since the last call, asked or in crashing."""
        written = b""
        with contextlib.suppress(OSError):
            written = self._stack_file.read_bytes()[self._stacks_read :]
        self._stacks_read += len(written)
        return stacks.of_dump(written.decode(errors="replace").rpartition("Fatal Python error")[2])

    def stack_now(self) -> str:
        """Where a user's code is in its busiest threads, if anywhere. It waits a moment for the answer."""
        ticks = self.cpu_ticks()
        for thread in sorted(ticks, key=ticks.__getitem__, reverse=True)[:3]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(thread, SHOW_STACK)
            time.sleep(0.02)
            owner, place = self.read_stack()
            if owner is not None:
                return place
        return ""

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def ending(self) -> str:
        """How it ended, once it has closed its socket."""
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if status >= 0:
            return f"exited with status {status}"
        name = signal.Signals(-status).name if -status in signal.Signals else f"signal {-status}"
        return f"was killed by {name}"

    def hang_up(self) -> None:
        """Closes the socket. A sound worker then exits, as any Python program does."""
        self._detach()
        self._unsent.clear()
        self._socket.close()

    def kill(self, grace: float = 0.0) -> None:
        """Ends it and its children, and removes its folder."""
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with self._lifeline:
            self._lifeline.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in a driver
            self._process.wait(2)
        if self._memory is not None:
            os.close(self._memory)
            self._memory = None
        shutil.rmtree(self._folder, ignore_errors=True)

    def _detach(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
        self._loop = None

    def _flush(self) -> None:
        if self._loop is None:
            return
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # the next read shows that it has gone
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._socket, self._flush)
        else:
            self._loop.remove_writer(self._socket)
