"""Runs the code in a child, holds it to the limits, and reports how it ended. It is process 1 of the sandbox.

The report is the start of standard error: `finished <exit code> <limit or ->`, then what the code wrote there. The
code never has that stream, so it cannot write a report.
"""

import contextlib
import os
import resource
import select
import sys
import time

POLL = 0.02  # seconds
KILL = 9


def main() -> None:
    path, seconds, *numbers = sys.argv[1:8]
    memory, processes, output, uid, relay = map(int, numbers)
    isolated = os.getpid() == 1
    if isolated and not uid:
        forbid_tracing()
    out, err, note = os.pipe(), os.pipe(), os.pipe()
    with open(path, "rb") as file:
        code = file.read()
    child = os.fork()
    if child == 0:
        os.setsid()
        os.dup2(out[1] if relay else 1, 1)
        os.dup2(err[1], 2)
        for descriptor in (*out, *err, note[0]):
            os.close(descriptor)
        restrict(memory, processes if isolated else 0, uid)
        run(code, note[1])
        return
    os.close(0)
    if not relay:
        os.close(1)  # the reader sees the end of the stream when the code exits
    streams = {out[0]: bytearray(), err[0]: bytearray(), note[0]: bytearray()}
    limit, status = watch(child, streams, float(seconds), output, (memory, processes) if isolated else None)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        # Only as process 1 of a namespace does -1 mean the sandbox and nothing else.
        os.kill(-1 if isolated else -child, KILL)
    with contextlib.suppress(ChildProcessError):
        if not os.waitpid(child, os.WNOHANG)[0]:
            os.kill(child, KILL)  # it may have had no time to make its group
    limit = limit or ("memory" if streams[note[0]] else "-")
    if relay:
        sys.stdout.buffer.write(streams[out[0]][:output])
        sys.stdout.flush()
    sys.stderr.buffer.write(f"finished {status} {limit}\n".encode() + streams[err[0]][:output])
    sys.stderr.flush()
    os._exit(0)


def forbid_tracing() -> None:
    """Keeps the sandboxed code from inspecting this process.

    The code has our user id, and could otherwise open our memory and streams through /proc.
    """
    import ctypes
    import signal

    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles


def restrict(memory: int, processes: int, uid: int) -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: 256}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = memory
    if processes:
        limits[resource.RLIMIT_NPROC] = processes + 3  # to be seen over it, with us counted and the first one gone
    for kind, value in limits.items():
        hard = resource.getrlimit(kind)[1]
        value = value if hard == resource.RLIM_INFINITY else min(value, hard)
        resource.setrlimit(kind, (value, value))
    if uid:  # the kernel does not limit root's processes
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)


def run(code: bytes, note: int) -> None:
    import site

    site.setquit()
    sys.path += sys.argv[8:]
    sys.argv = ["main.py"]
    module = sys.modules["__main__"] = type(sys)("__main__")
    try:
        exec(compile(code, "main.py", "exec"), module.__dict__)
    except Exception as error:
        if isinstance(error, MemoryError):
            os.write(note, b"!")
        import linecache
        import traceback

        linecache.cache["main.py"] = (0, None, code.decode(errors="replace").splitlines(True), "main.py")
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)


def watch(
    child: int, streams: "dict[int, bytearray]", seconds: float, output: int, totals: "tuple | None"
) -> "tuple[str, int]":
    """Collects output until the child ends or passes a limit. Returns the limit's name and the child's exit code."""
    now = time.monotonic()
    deadline, next_count = now + seconds, now + POLL
    exits, ended, status = [], False, -KILL
    with contextlib.suppress(AttributeError, OSError):  # without this, the child's end is noticed a little later
        exits = [os.pidfd_open(child)]
    while True:
        if not ended and (waited := os.waitpid(child, os.WNOHANG))[0]:
            ended, status = True, os.waitstatus_to_exitcode(waited[1])
        ready = select.select([*streams, *exits], [], [], 0 if ended else POLL)[0]
        ready = [stream for stream in ready if stream in streams]
        for stream in ready:
            streams[stream] += os.read(stream, 1 << 16)
        if sum(map(len, streams.values())) > output:
            return "output", status
        now = time.monotonic()
        if totals and (ended or now >= next_count):
            next_count = now + POLL
            if limit := total_passed(*totals):
                return limit, status
        if ended and not ready:
            return "", status
        if now > deadline:
            return "time", status


def total_passed(memory: int, processes: int) -> str:
    threads = pages = 0
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1":
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                threads, pages = threads + int(fields[17]), pages + int(fields[21])
    if threads > processes:
        return "processes"
    return "memory" if pages * resource.getpagesize() > memory else ""


if __name__ == "__main__":
    main()
