"""A sandbox that lasts: many commands, one file system, and a shell that keeps its state."""

import contextlib
import json
import os
import queue
import shlex
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from skyrl_gym.error import SandboxError
from skyrl_gym.sandbox import backends
from skyrl_gym.sandbox.backends import Machine
from skyrl_gym.sandbox.inside import source
from skyrl_gym.sandbox.python import ProcessResult
from skyrl_gym.settings import Settings

_GRACE = 120.0  # seconds for a sandbox to start, to answer after a command's own time, and to end
_MAX_FILE_BYTES = 2**30


class SessionSettings(Settings):
    backend: Literal["bubblewrap", "docker", "podman", "none"] = "bubblewrap"
    image: Annotated[str, Field(pattern=r"^\w")] | None = None  # for Docker and podman; it needs bash
    memory_mb: Annotated[int, Field(ge=64)] = 4096
    max_processes: Annotated[int, Field(ge=4)] = 256  # threads count too
    max_output_bytes: Annotated[int, Field(ge=1)] = 16 * 2**20  # of one command
    environments: tuple[str, ...] = ()  # folders to show read-only, such as virtual environments; each bin is on PATH
    variables: dict[str, str] = {}
    prelude: str = ""  # shell text that runs before a command, or once in the persistent shell

    @property
    def in_container(self) -> bool:
        return self.backend in ("docker", "podman")


class Session:
    """A sandbox that stays alive to run many shell commands on the same files.

    Commands start in `workdir`, where they see `folder` and may change it. With no folder, `workdir` is the image's
    own. Text passes in and out as UTF-8 with `surrogateescape`, so no byte is lost. `close` may be called from any
    thread.
    """

    def __init__(
        self,
        settings: SessionSettings,
        folder: Path | None,
        workdir: str = "/workspace",
        machine: Machine | None = None,
    ) -> None:
        if machine is not None and not settings.in_container:
            raise SandboxError(f"a machine needs an image, and {settings.backend} runs none; choose docker or podman")
        self._machine = machine
        self.settings, self.workdir = settings, str(folder) if settings.backend == "none" else workdir
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._asking, self._closing, self._closed = threading.Lock(), threading.Lock(), False
        self._process: subprocess.Popen[bytes] | None = None
        self._launch = backends.Launch([])
        self._own = Path(tempfile.mkdtemp(prefix="skyrl-gym-", dir=os.environ.get("SKYRL_WORKER_FOLDER")))
        try:
            self._start(folder)
        except BaseException:
            self.close()
            raise

    @property
    def container(self) -> str | None:
        """The name that Docker or podman knows it by."""
        return self._launch.container

    def run(self, command: str, *, stdin: str = "", timeout: float = 60.0, user: str | None = None) -> ProcessResult:
        """Runs a command in a bash of its own. What it leaves running in its process group is ended.

        Only a `Machine` can run it as another `user`.
        """
        script = f"{self.settings.prelude}\ncd {shlex.quote(self.workdir)} || exit\n{command}"
        request = {"do": "run", "command": script, "stdin": stdin, "timeout": timeout, "user": user}
        return ProcessResult(**self._ask(request, timeout))

    def put(self, path: str, source: Path | None) -> None:
        """Replaces what is at `path` in the sandbox with a copy of a file or folder, or with nothing.

        It uses none of the sandbox's own programs, which a model may have changed.
        """
        name = os.urandom(4).hex()
        staged, inside = self._own / "code" / name, f"{self._launch.code_folder}/{name}/copy"
        staged.mkdir()
        try:
            if source is not None and source.is_dir() and not source.is_symlink():
                shutil.copytree(source, staged / "copy", symlinks=True)
            elif source is not None:
                shutil.copy2(source, staged / "copy", follow_symlinks=False)
            answer = self._ask({"do": "put", "path": path, "source": source and inside}, _GRACE)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        if answer:
            raise SandboxError(f"cannot write {path} in the sandbox: {answer['stderr']}")

    def shell(self, command: str, *, timeout: float = 60.0) -> ProcessResult:
        """Runs a command in the persistent shell, with both streams in `stdout`.

        After a limit or an `exit`, the next command gets a new shell in the same folder.
        """
        return ProcessResult(**self._ask({"do": "shell", "command": command, "timeout": timeout}, timeout))

    def limit_passed(self) -> Literal["memory", "processes"] | None:
        """Returns the limit for which every process was killed since the last call, or None.

        This is the only report of a limit that a job left running has passed.
        """
        return self._ask({"do": "limit_passed"}, 0)["limit"]

    def forward(self) -> tuple[Path, int]:
        """Lets code in the sandbox reach a server outside it, and returns a path and a port for that.

        Serve a Unix socket at the path. The port, on the sandbox's loopback, leads to that socket.
        """
        name = os.urandom(4).hex()
        answer = self._ask({"do": "forward", "path": f"{self._launch.code_folder}/{name}"}, 0)
        if "port" not in answer:
            raise SandboxError(f"cannot listen inside the sandbox: {answer['stderr']}")
        return self._own / "code" / name, answer["port"]

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
            if self._process is not None:
                self._end(self._process)
            shutil.rmtree(self._own, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, folder: Path | None) -> None:
        (code := self._own / "code").mkdir()
        code.chmod(0o755)
        for name in ("keeper", "supervisor"):
            (code / f"{name}.py").write_text(source(name))
        environments = [os.path.abspath(os.path.expanduser(one)) for one in self.settings.environments]
        self._launch = self._prepare(folder, environments)
        threading.Thread(target=self._keep, name="skyrl-gym session", daemon=True).start()
        self._next_answer(_GRACE)
        settings = self.settings
        self._send(
            {
                "workdir": self.workdir,
                "scratch": str(self._own) if settings.backend == "none" else "/dev/shm",
                "uid": self._launch.uid,
                "user": self._machine and self._machine.user,
                "path": [f"{one}/bin" for one in environments],
                "variables": {"USER": "agent", "LANG": "C.UTF-8", "PAGER": "cat", **settings.variables},
                "prelude": settings.prelude,
                "memory": settings.memory_mb * 2**20,
                "processes": settings.max_processes,
                "output": settings.max_output_bytes,
                "file": _MAX_FILE_BYTES,
            }
        )
        for path, copied in self._machine.files.items() if self._machine else ():
            self.put(path, copied)
        if not (trial := self.run("true", timeout=_GRACE)).ok:
            raise SandboxError(f"commands do not run in {settings.backend}: {trial.limit or trial.stderr[-300:]}")

    def _prepare(self, folder: Path | None, environments: list[str]) -> backends.Launch:
        settings, backend = self.settings, self.settings.backend
        if missing := [one for one in environments if not os.path.isdir(one)]:
            raise SandboxError(f"sandbox.environments: there is no folder {missing[0]}")
        if backend != "none" and not shutil.which("bwrap" if backend == "bubblewrap" else backend):
            raise SandboxError(f"{backend} is not installed; install it, or choose another sandbox.backend")
        shown = [path for one in environments for path in (one, *_base_python(one))]
        if settings.in_container:
            if settings.image is None:
                raise SandboxError(f"{backend} needs a sandbox.image")
            volumes = [f"{path}:{path}:ro" for path in shown] + ([f"{folder}:{self.workdir}:z"] if folder else [])
            limits = settings.memory_mb * 2**20, settings.max_processes
            return backends.lasting_container(backend, self._own, volumes, settings.image, *limits, self._machine)
        if folder is None:
            raise SandboxError(f"{backend} has no image, so the session needs a folder")
        if backend == "none":
            return backends.unconfined(self._own)
        return backends.lasting_bubblewrap(self._own, shown, folder, self.workdir)

    def _keep(self) -> None:
        """Starts the sandbox's process, and queues its answers until it ends.

        bubblewrap dies with the thread that started it, so this runs on a thread that lasts as long as the session.
        """
        launch = self._launch
        try:
            with open(self._own / "errors", "wb") as errors:
                self._process = subprocess.Popen(
                    [*launch.python, "-S", "-B", f"{launch.code_folder}/keeper.py"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env=launch.variables,
                    pass_fds=launch.descriptors,
                    start_new_session=True,
                )
            self._answers.put(b"{}")
            assert self._process.stdout is not None
            with self._process.stdout as lines:
                for line in lines:
                    self._answers.put(line)
            self._process.wait()
        finally:
            self._answers.put(b"")
            for descriptor in launch.descriptors:
                os.close(descriptor)

    def _ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        with self._asking:
            self._send(request)
            return self._next_answer(seconds + _GRACE)

    def _send(self, message: dict[str, Any] | None) -> None:
        assert self._process is not None and self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # it has ended, and the missing answer will say so
            self._process.stdin.write(b"\n" if message is None else json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def _next_answer(self, seconds: float) -> dict[str, Any]:
        try:
            line = self._answers.get(timeout=seconds)
        except queue.Empty:
            self.close()
            raise SandboxError(f"{self.settings.backend} did not answer within {seconds:g} s") from None
        if line.endswith(b"}\n") or line == b"{}":
            return json.loads(line)
        self._answers.put(b"")  # for the next caller
        said = ""
        with contextlib.suppress(OSError):
            said = (self._own / "errors").read_text(errors="replace").strip()[-500:]
        raise SandboxError(f"the {self.settings.backend} sandbox has ended{': ' if said else ''}{said}")

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        self._send(None)
        try:
            process.wait(_GRACE / 4)
        except subprocess.TimeoutExpired:
            process.kill()
        if process.wait() and self._launch.removal:
            with contextlib.suppress(subprocess.SubprocessError):
                subprocess.run(self._launch.removal, capture_output=True, timeout=_GRACE)
        with contextlib.suppress(OSError):
            assert process.stdin is not None
            process.stdin.close()


def _base_python(environment: str) -> list[str]:
    """Returns the folders that a virtual environment needs from the Python that it was made from."""
    python = Path(environment, "bin", "python")
    if not Path(environment, "pyvenv.cfg").is_file() or not python.is_symlink():
        return []
    prefixes = {python.resolve().parents[1], Path(os.path.normpath(python.parent / python.readlink())).parents[1]}
    return sorted(str(prefix / part) for prefix in prefixes - {Path(environment)} for part in ("bin", "lib"))
