"""A program that runs on this machine and cannot outlive us."""

import contextlib
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from skyrl_train import storage
from skyrl_train.placement.launcher import Command

# The subshell waits on a pipe that only we write to. However we die, that closes, and it kills its process group.
_LIFELINE = 'exec 3<&0; (trap "" TERM; read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
GRACE_SECONDS = 5.0
TAIL_LINES, TAIL_BYTES = 12, 4096
PORTS = range(20_000, 32_768)  # above those of Ray's workers, and below those that Linux hands out by itself


def free_port(host: str) -> int:
    """A program binds it only seconds later. Until then the kernel could give one of its own choice to any socket."""
    for _ in range(20):
        with contextlib.suppress(OSError), socket.create_server((host, secrets.choice(PORTS))) as probe:
            return probe.getsockname()[1]
    with socket.create_server((host, 0)) as probe:
        return probe.getsockname()[1]


class Child:
    """It has a session of its own, so Ctrl-C reaches only the run, which still needs it to save."""

    def __init__(
        self, name: str, command: Command, host: str, logs: Path | None, environment: Mapping[str, str]
    ) -> None:
        port, self.name = free_port(host), name
        self.url, self._folder = f"http://{host}:{port}", Path(tempfile.mkdtemp(prefix="skyrl-train-"))
        values = {"python": sys.executable, "host": host, "port": str(port), "folder": str(self._folder)}

        def filled(text: str) -> str:
            return re.sub(rf"\{{({'|'.join(values)})\}}", lambda found: values[found[1]], text)

        for relative, text in command.files.items():
            (self._folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / relative).write_text(text, encoding="utf-8")
        own = {variable: filled(value) for variable, value in command.environment.items()}
        words = [*map(filled, command.words)]
        if os.path.isabs(words[0]):  # as if its environment were activated: SGLang, for one, looks for its own ninja
            own["PATH"] = os.pathsep.join([os.path.dirname(words[0]), os.environ.get("PATH", os.defpath)])
        self._log = (logs or self._folder) / f"{name.replace(' ', '-')}.log"
        with storage.reporting(self._log):
            self._log.parent.mkdir(parents=True, exist_ok=True)
            log = self._log.open("ab")
        with log:
            self._log_start = log.tell()  # a resumed run adds to the log
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _LIFELINE, name, *words],
                env={**os.environ, "PYTHONUNBUFFERED": "1", **environment, **own},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._process.pid

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def ended(self) -> str | None:
        if (status := self.status) is None:
            return None
        how = f"exited with status {status}" if status >= 0 else f"was killed by {signal.Signals(-status).name}"
        hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
        tail = self._tail()
        return f"{self.name} {how}{hint}" + (f". The end of {self._log}:\n{tail}" if tail else "")

    def interrupt(self) -> None:
        self._process.terminate()

    def stop(self) -> None:
        """Ends all that it started, too."""
        self.interrupt()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in a driver
            self._process.wait(GRACE_SECONDS)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _tail(self) -> str:
        try:
            with self._log.open("rb") as log:
                log.seek(max(self._log_start, self._log.stat().st_size - TAIL_BYTES))
                return "\n".join(log.read().decode(errors="replace").strip().splitlines()[-TAIL_LINES:])
        except OSError:
            return ""
