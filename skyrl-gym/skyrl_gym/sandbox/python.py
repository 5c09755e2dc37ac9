"""Running Python that a model wrote."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from skyrl_gym.error import SandboxError
from skyrl_gym.sandbox import backends
from skyrl_gym.sandbox.inside import source
from skyrl_gym.sandbox.workers import CORES
from skyrl_gym.settings import Settings
from skyrl_gym.temporary import no_room

_GRACE = 60.0  # seconds for a sandbox to start and to end, on top of the code's own time
_REPORT = re.compile(rb"^finished (-?\d+) (time|memory|output|processes|-)\n", re.MULTILINE)
_ADVICE = (
    "Install bubblewrap (apt install bubblewrap), or Docker or podman and pull the image '{image}'. To run the "
    "model's code with no sandbox, and so with all your rights, set environment.skyrl_gym.<id>.sandbox.backend=none"
)


@dataclass(frozen=True)
class ProcessResult:
    stdout: str
    stderr: str
    exit_code: int  # negative: the signal that ended it
    limit: Literal["time", "memory", "output", "processes"] | None  # the one that it passed

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and self.limit is None


class Sandbox(Settings):
    """Runs Python programs in isolation, with the backend and the limits that these settings give.

    Each run gets a new sandbox: no network, none of the user's files or variables, and an empty /tmp.
    """

    backend: Literal["auto", "bubblewrap", "docker", "podman", "none"] = "auto"
    image: Annotated[str, Field(pattern=r"^\w")] = "python:3.12-slim"  # for Docker and podman
    memory_mb: Annotated[int, Field(ge=64)] = 1024
    max_processes: Annotated[int, Field(ge=1)] = 32  # threads count too
    max_output_bytes: Annotated[int, Field(ge=1)] = 16 * 2**20
    packages: tuple[str, ...] = ()  # folders that the code may read and import from

    def require(self) -> str:
        """Returns the backend that will be used, once it has been seen to work. Raises `SandboxError` if none works."""
        backend, problem = _choose(self)
        if backend is None:
            raise SandboxError(
                f"there is no sandbox for the model's code ({problem}). " + _ADVICE.format(image=self.image)
            )
        return backend

    def run(self, code: str, *, stdin: str = "", timeout: float = 10.0) -> ProcessResult:
        """Runs a Python program. Its `timeout`, in seconds, starts once it has a core to itself."""
        backend = self.require()
        with CORES:
            try:
                with tempfile.TemporaryFile() as file:
                    file.write(stdin.encode(errors="replace"))
                    file.seek(0)
                    descriptor = os.dup(file.fileno())
            except OSError as error:
                raise SandboxError(no_room("a program's input", error)) from None
            return self._run(backend, code, timeout, descriptor, None)

    def _run_connected(self, first: str, second: str, timeout: float) -> tuple[ProcessResult, ProcessResult]:
        """Runs two programs in a sandbox each. What one writes to standard output, the other reads."""
        backend = self.require()
        with CORES, ThreadPoolExecutor(1) as pool:
            forth, back = os.pipe(), os.pipe()
            other = pool.submit(self._run, backend, second, timeout, forth[0], back[1])
            return self._run(backend, first, timeout, back[0], forth[1]), other.result()

    def _run(self, backend: str, code: str, timeout: float, stdin: int, stdout: int | None) -> ProcessResult:
        """Runs a program in a new sandbox of this backend. It takes over the descriptors `stdin` and `stdout`."""
        scratch = os.environ.get("SKYRL_WORKER_FOLDER")  # removed even if this process is killed
        with tempfile.TemporaryDirectory(prefix="skyrl-gym-", dir=scratch, ignore_cleanup_errors=True) as folder:
            descriptors = [stdin] if stdout is None else [stdin, stdout]
            try:
                launch = self._prepare(backend, Path(folder), code)
                descriptors += launch.descriptors
                limits = (timeout, self.memory_mb * 2**20, self.max_processes, self.max_output_bytes)
                arguments = (
                    f"{launch.code_folder}/main.py",
                    *limits,
                    launch.uid,
                    int(stdout is None),
                    *self._folders(),
                )
                process = subprocess.Popen(
                    [*launch.python, "-S", "-B", f"{launch.code_folder}/supervisor.py", *map(str, arguments)],
                    stdin=stdin,
                    stdout=subprocess.PIPE if stdout is None else stdout,
                    stderr=subprocess.PIPE,
                    cwd=folder,
                    env=launch.variables,
                    pass_fds=launch.descriptors,
                    start_new_session=True,
                )
            except OSError as error:
                raise SandboxError(f"{backend} did not start: {error}") from error
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            return _result(backend, process, launch, timeout + _GRACE)

    def _folders(self) -> list[str]:
        return [os.path.abspath(os.path.expanduser(folder)) for folder in self.packages]

    def _prepare(self, backend: str, folder: Path, code: str) -> backends.Launch:
        (folder / "code").mkdir()
        (folder / "code").chmod(0o755)
        for name, text in {"main.py": code, "supervisor.py": source("supervisor")}.items():
            (folder / "code" / name).write_bytes(text.encode(errors="replace"))
            (folder / "code" / name).chmod(0o644)
        if backend == "bubblewrap":
            return backends.bubblewrap(folder, self._folders())
        if backend == "none":
            return backends.unconfined(folder)
        return backends.container(
            backend, folder, self._folders(), self.image, self.memory_mb * 2**20, self.max_processes
        )


def _result(backend: str, process: subprocess.Popen[bytes], launch: backends.Launch, seconds: float) -> ProcessResult:
    with process:
        try:
            stdout, stderr = process.communicate(timeout=seconds)
        except BaseException as error:
            if backend != "none":  # there the supervisor is all that will end the code
                process.kill()
            if launch.removal:
                with contextlib.suppress(subprocess.SubprocessError):
                    subprocess.run(launch.removal, capture_output=True, timeout=_GRACE)
            if isinstance(error, subprocess.TimeoutExpired):
                process.kill()
                raise SandboxError(f"{backend} did not end within {seconds:g} s") from None
            raise
    if (report := _REPORT.search(stderr)) is None:
        said = stderr.decode(errors="replace").strip()[-500:] or f"exit code {process.returncode}"
        raise SandboxError(f"{backend} failed: {said}")
    limit: Any = None if report[2] == b"-" else report[2].decode()
    text = [stream.decode(errors="replace") for stream in (stdout or b"", stderr[report.end() :])]
    return ProcessResult(text[0], text[1], int(report[1]), limit)


@functools.cache
def _choose(sandbox: Sandbox) -> tuple[str | None, str]:
    """The first backend that runs a program, or why none does."""
    if missing := [folder for folder in sandbox._folders() if not os.path.isdir(folder)]:
        raise SandboxError(f"sandbox.packages: there is no folder {missing[0]}")
    problems = []
    for backend in ("bubblewrap", "podman", "docker") if sandbox.backend == "auto" else (sandbox.backend,):
        if backend != "none" and shutil.which("bwrap" if backend == "bubblewrap" else backend) is None:
            problems.append(f"{backend} is not installed")
            continue
        try:
            # A sandbox in which every program fails would score every reply 0.
            trial = sandbox._run(backend, "import json, math", _GRACE, os.open(os.devnull, os.O_RDONLY), None)
            if trial.ok:
                return backend, ""
            problems.append(f"Python does not run in {backend}: {trial.limit or trial.stderr.strip()[-300:]}")
        except SandboxError as error:
            problems.append(str(error))
    return None, "; ".join(problems)
