"""A program that runs an MCP server as its child, and sees that none of the server's processes outlives its client.

The SDK starts it in a session of its own, where killing the client's process group does not reach. It ends the server
once the client closes standard input or dies, and also ends what a server that has exited leaves behind.

Its arguments are the most bytes that a message may have, and the command. It imports only the standard library.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
from typing import IO

_GRACE_SECONDS = 0.75  # to exit by itself, and again after SIGTERM. Both fit in the 2 s that the SDK waits.
_POLL_MILLISECONDS = 200
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    limit, client, stopping = int(sys.argv[1]), os.getppid(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    if sys.platform == "linux":  # orphans become our children, even those that left the process group
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        server = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE)
    except OSError as error:
        sys.exit(f"[it cannot be run: {error}]")
    relay = threading.Thread(target=_relay, args=(server.stdout, limit), daemon=True)
    relay.start()
    try:
        hang_up = select.poll()
        hang_up.register(0, select.POLLHUP)  # without reading, which is for the server
        while server.poll() is None and relay.is_alive() and os.getppid() == client and not stopping.is_set():
            if hang_up.poll(_POLL_MILLISECONDS):
                break
        if not _exits(server):
            os.killpg(0, signal.SIGTERM)
            _exits(server)
        elif server.returncode:
            _say(f"[exit status {server.returncode}]\n".encode())
        _kill_descendants()
        relay.join(_GRACE_SECONDS)
    finally:
        os.killpg(0, signal.SIGKILL)  # this process too


def _relay(output: IO[bytes], limit: int) -> None:
    """Passes on the server's messages. Whatever else it prints goes with its standard error."""
    with contextlib.suppress(BrokenPipeError):
        while line := output.readline(limit + 1):
            if len(line) > limit:
                return _say(f"[it sent a message of over {limit >> 20} MiB]\n".encode())
            if line.lstrip().startswith(b"{") and b'"jsonrpc"' in line:
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
            else:
                _say(line)


def _say(text: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(2, text)


def _exits(server: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_SECONDS)
    return server.returncode is not None


def _kill_descendants() -> None:
    """Kills one generation after another, since each becomes our children when its parents die."""
    while sys.platform == "linux" and (children := [pid for pid in os.listdir("/proc") if _is_child(pid)]):
        for pid in map(int, children):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _is_child(pid: str) -> bool:
    if pid.isdecimal():
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1]) == os.getpid()
    return False


if __name__ == "__main__":
    main()
