"""Runs a session's commands, as process 1 of its sandbox.

It takes requests as lines of JSON on standard input, and answers each on standard output. Where the host has no Python
to lend a container, it runs on the image's own, so it keeps to the syntax of 3.8.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import resource
import select
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skyrl_gym.sandbox.inside import supervisor
else:
    import supervisor

POLL = 0.05  # seconds
KILL = 9


class Keeper:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.isolated = settings, os.getpid() == 1
        self.folder = settings["workdir"]  # of the shell
        self.bash: Any = None
        self.status = self.status_there = -1  # the pipe of the shell's exit codes: our end, and its number in the shell
        self.children: set[int] = set()
        self.starting = threading.Lock()
        self.passed = ""  # the limit that the guard enforced during this command
        self.unreported = ""  # and since `limit_passed` was last asked

    def start(self, arguments: list[str], user: str | None = None, **options: Any) -> Any:
        if uid := self.settings["uid"]:
            options.update(user=uid, group=uid, extra_groups=[])
        variables = {**os.environ, **self.settings["variables"]}
        if user := user or self.settings["user"]:
            name, home, ids = account(user)
            options.update(ids)
            variables.update(USER=name, HOME=home)
        variables["PATH"] = ":".join([*self.settings["path"], variables["PATH"]])
        with self.starting:
            child = subprocess.Popen(
                arguments, stdout=subprocess.PIPE, env=variables, start_new_session=True, **options
            )
            self.children.add(child.pid)
        return child

    def stop(self, child: Any) -> int:
        kill_group(child.pid)
        code = child.wait()
        self.children.discard(child.pid)
        for stream in filter(None, (child.stdin, child.stdout, child.stderr)):
            with contextlib.suppress(OSError):
                stream.close()
        return code

    def run(self, command: str, stdin: str, timeout: float, user: str | None) -> dict[str, Any]:
        with tempfile.TemporaryFile(dir=self.settings["scratch"]) as file:
            file.write(stdin.encode(errors="surrogateescape"))
            file.seek(0)
            child = self.start(["bash", "-c", command], user, stdin=file, stderr=subprocess.PIPE, cwd="/")
        stdout, stderr = bytearray(), bytearray()
        limit = self.watch(child, {child.stdout.fileno(): stdout, child.stderr.fileno(): stderr}, timeout)
        return self.report(stdout, stderr, self.stop(child), limit)

    def shell(self, command: str, timeout: float) -> dict[str, Any]:
        if self.bash is None or self.bash.poll() is not None:
            self.restart_shell()
        there = self.status_there
        line = f"eval {shlex.quote(command)} </dev/null {there}>&-; builtin printf '%s %s\\0' $? \"$PWD\" >&{there}\n"
        with contextlib.suppress(BrokenPipeError):
            self.bash.stdin.write(line.encode(errors="surrogateescape"))
            self.bash.stdin.flush()
        output, status = bytearray(), bytearray()
        limit = self.watch(self.bash, {self.bash.stdout.fileno(): output, self.status: status}, timeout, status)
        code, _, folder = os.fsdecode(bytes(status)).partition("\0")[0].partition(" ")
        if limit or not code.isdecimal():
            return self.report(output, bytearray(), self.end_shell(), limit)
        self.folder = folder
        return self.report(output, bytearray(), int(code), limit)

    def restart_shell(self) -> None:
        if self.bash is not None:
            self.end_shell()
        self.status, self.status_there = os.pipe()
        options = {"stdin": subprocess.PIPE, "stderr": subprocess.STDOUT, "pass_fds": [self.status_there]}
        self.bash = self.start(["bash", "--norc", "--noprofile"], user=None, cwd="/", **options)
        os.close(self.status_there)
        last, first = shlex.quote(self.folder), shlex.quote(self.settings["workdir"])
        self.bash.stdin.write(os.fsencode(f"{self.settings['prelude']}\ncd {last} || cd {first}\n"))

    def end_shell(self) -> int:
        code, self.bash = self.stop(self.bash), None
        os.close(self.status)
        return code

    def watch(self, child: Any, streams: dict[int, bytearray], seconds: float, status: bytearray | None = None) -> str:
        """Collects output until the command ends. Returns the limit that it passed, if any."""
        deadline, reading, self.passed = time.monotonic() + seconds, set(streams), ""
        while True:
            ended = child.poll() is not None or status is not None and b"\0" in status
            ready = select.select(reading, [], [], 0 if ended else POLL if reading else 0.002)[0]
            for stream in ready:
                data = os.read(stream, 1 << 16)
                streams[stream] += data
                if not data:
                    reading.remove(stream)
            if sum(map(len, streams.values())) > self.settings["output"]:
                return "output"
            if ended and not ready:
                return self.passed
            if time.monotonic() > deadline:
                return "time"

    def report(self, stdout: bytearray, stderr: bytearray, exit_code: int, limit: str) -> dict[str, Any]:
        out, err = (stream[: self.settings["output"]].decode(errors="surrogateescape") for stream in (stdout, stderr))
        return {"stdout": out, "stderr": err, "exit_code": exit_code, "limit": limit or None}

    def put(self, path: str, source: str | None) -> dict[str, Any]:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)
        if source is not None:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.path.isdir(source) and not os.path.islink(source):
                shutil.copytree(source, path, symlinks=True)
            else:
                shutil.copy2(source, path, follow_symlinks=False)
        return {}

    def forward(self, path: str) -> dict[str, Any]:
        listener = socket.create_server(("127.0.0.1", 0))
        in_background(relay, listener, path)
        return {"port": listener.getsockname()[1]}

    def limit_passed(self) -> dict[str, Any]:
        limit, self.unreported = self.unreported, ""
        return {"limit": limit or None}

    def guard(self) -> None:
        """Enforces the limits on memory and processes.

        It does so between commands too, since a job may be left running.
        """
        while True:
            time.sleep(4 * POLL)
            with self.starting:
                for name in filter(str.isdigit, os.listdir("/proc")):
                    if int(name) not in self.children:  # orphans are ours to bury
                        with contextlib.suppress(ChildProcessError):
                            os.waitpid(int(name), os.WNOHANG)
            if limit := supervisor.total_passed(self.settings["memory"], self.settings["processes"]):
                self.passed = self.unreported = limit
                with contextlib.suppress(ProcessLookupError):
                    os.kill(-1, KILL)  # only as process 1 of a namespace does -1 mean the sandbox and nothing else

    def listen(self, requests: queue.SimpleQueue[dict[str, Any]]) -> None:
        """Reads requests from standard input into the queue.

        An empty line ends the session, even in the middle of a command. So does the owner's death.
        """
        while line := sys.stdin.readline().strip():
            requests.put(json.loads(line))
        with self.starting:
            for child in list(self.children):
                kill_group(child)
            os._exit(0)


def account(user: str) -> tuple[str, str, dict[str, Any]]:
    """The name, home and ids of an image's user, who is given as for Docker.

    `pwd` would load the image's own libraries, which need not fit this Python.
    """

    def table(name: str) -> list[list[str]]:
        with contextlib.suppress(FileNotFoundError), open(f"/etc/{name}", errors="replace") as file:
            return [fields for fields in (line.rstrip("\n").split(":") for line in file) if len(fields) > 3]
        return []

    user, _, group = user.partition(":")
    unlisted = ["root", "", "0", "0", "", "/root"] if user in ("root", "0") else [user, "", user, "0", "", "/"]
    name, _, uid, gid, _, home = next((one for one in table("passwd") if user in (one[0], one[2])), unlisted)[:6]
    groups = table("group")
    gid = next((one[2] for one in groups if one[0] == group), group or gid)
    if not (uid + gid).isdecimal():
        raise ValueError(f"the image has no user or group '{group if uid.isdecimal() else user}'")
    others = [int(one[2]) for one in groups if name in one[3].split(",")]
    return name, home, {"user": int(uid), "group": int(gid), "extra_groups": others}


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, KILL)


def in_background(function: Any, *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def relay(listener: socket.socket, path: str) -> None:
    while True:
        with contextlib.suppress(OSError, RuntimeError):  # out of descriptors or threads: that caller is turned away
            in_background(splice, listener.accept()[0], path)


def splice(inner: socket.socket, path: str) -> None:
    with contextlib.suppress(OSError), inner, socket.socket(socket.AF_UNIX) as outer:
        outer.connect(path)
        while data := (ready := select.select([inner, outer], [], [])[0][0]).recv(1 << 16):
            (outer if ready is inner else inner).sendall(data)


def main() -> None:
    keeper = Keeper(json.loads(sys.stdin.readline()))
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: keeper.settings["file"]}
    if keeper.isolated:
        supervisor.forbid_tracing()
        limits[resource.RLIMIT_NPROC] = keeper.settings["processes"] + 32  # to be seen over it, with our own threads
        in_background(keeper.guard)
    for kind, value in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard),) * 2)
    in_background(keeper.listen, requests)
    while True:
        request = requests.get()
        try:
            answer = getattr(keeper, request.pop("do"))(**request)
        except (OSError, ValueError) as error:  # such as a full /tmp, which the commands may have brought about
            answer = keeper.report(bytearray(), bytearray(str(error).encode()), 126, "")
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
