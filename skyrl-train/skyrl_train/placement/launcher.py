"""Starts programs on the devices that were set aside for them, as children that cannot outlive us."""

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
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

import torch

from skyrl_train import storage
from skyrl_train.config import SkyRLConfig
from skyrl_train.error import ConfigError
from skyrl_train.models.hardware import can_use_gpu

# The subshell waits on a pipe that only we write to. However we die, that closes, and it kills its process group.
_LIFELINE = 'exec 3<&0; (trap "" TERM; read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
GRACE_SECONDS = 5.0
TAIL_LINES, TAIL_BYTES = 12, 4096
PORTS = range(20_000, 32_768)  # above those of Ray's workers, and below those that Linux hands out by itself


@dataclass(frozen=True)
class Command:
    """A program to start.

    `{python}` in a word or a value stands for the node's interpreter, `{host}` and `{port}` for where to listen.
    """

    words: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)  # on top of the node's
    files: Mapping[str, str] = field(default_factory=dict)  # texts that it finds under these names in `{folder}`


class Process(Protocol):
    @property
    def url(self) -> str:
        """Where it listens: `http://{host}:{port}`."""
        ...

    def ended(self) -> str | None:
        """How it ended, with its name and the last of its output. None while it runs."""
        ...


class Launcher(Protocol):
    """Starts engines in other processes. What it started ends when it is closed, and when this process dies."""

    key: str  # that the servers which it starts must ask for
    colocated: bool  # whether the engines are on the learner's devices, and so must sleep while it works

    def start_engine(self, index: int, command: Command) -> Process:
        """Starts an engine, and returns at once. The engine sees only its own GPUs."""
        ...


def free_port(host: str) -> int:
    """Finds a free port, if it can outside the range that the kernel hands out.

    A program binds it only seconds later. Until then the kernel could give one of its own choice to any socket.
    """
    for _ in range(20):
        with contextlib.suppress(OSError), socket.create_server((host, secrets.choice(PORTS))) as probe:
            return probe.getsockname()[1]
    with socket.create_server((host, 0)) as probe:
        return probe.getsockname()[1]


class Child:
    """A program that runs as a child process, with its log.

    It has a session of its own, so Ctrl-C reaches only the run, which still needs it to save.
    """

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
        """Ends the program, and all that it started."""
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


class LocalLauncher:
    """Starts engines on this machine.

    The engines take the GPUs in order. The learner shares the first, unless they never sleep.
    """

    def __init__(self, config: SkyRLConfig, logs: Path | None = None) -> None:
        self._generator, self._logs = config.generator, logs
        self._gpus = visible_gpus(torch.cuda.device_count()) if config.trainer.device != "cpu" and can_use_gpu() else []
        self._children: list[Child] = []
        self.key = secrets.token_hex(32)
        self.colocated = bool(self._gpus) and not config.trainer.max_staleness

    def start_engine(self, index: int, command: Command) -> Child:
        size = self._generator.inference_engine_tensor_parallel_size
        needed = size * self._generator.num_inference_engines + (not self.colocated)
        if self._gpus and needed > len(self._gpus):
            raise ConfigError(
                f"the learner and the engines need {needed} GPUs, and this machine has {len(self._gpus)}; "
                "lower generator.num_inference_engines, or set trainer.placement to use a Ray cluster"
            )
        first = index * size + (not self.colocated)
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus[first : first + size])}
        self._children.append(Child(f"engine {index}", command, "127.0.0.1", self._logs, devices))
        return self._children[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for child in self._children:
            child.interrupt()
        for child in self._children:
            child.stop()


def visible_gpus(count: int) -> list[str]:
    """This process's GPUs, by the names that a child's `CUDA_VISIBLE_DEVICES` takes."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (given.split(",") if given else [*map(str, range(count))])[:count]
