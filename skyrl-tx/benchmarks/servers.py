"""Starting a server for a benchmark, and reading its memory."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import psutil
from tx.tinker.api.supervisor import ALLOCATOR

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

type Command = Callable[[str, int], list[str]]  # from a scratch folder and a port


def ours(folder: str, port: int, model: str = MODEL) -> list[str]:
    tx = str(Path(sys.executable).with_name("tx"))
    return [tx, "serve", "--base-model", model, "--port", str(port), "--state-dir", folder]


@contextlib.contextmanager
def serving(command: Command, cwd: Path | None = None) -> Iterator[tuple[str, Callable[[], float]]]:
    """Its URL, and what gives the sum of its processes' peaks of memory in GB."""
    with socket.socket() as held, tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # it never listens, so the server can share the port
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        process = psutil.Popen(
            command(folder, port), cwd=cwd, stdout=log, stderr=subprocess.STDOUT, env=os.environ | ALLOCATOR
        )

        def family() -> list[psutil.Process]:
            return [process, *process.children(recursive=True)] if process.poll() is None else []

        def peak() -> float:
            statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in family() if each.name() != "uv")
            return sum(int(size) for text in statuses for size in re.findall(r"VmHWM:\s+(\d+)", text)) * 1024 / 1e9

        try:
            _await_health(url := f"http://127.0.0.1:{port}", process)
            yield url, peak
        except Exception:
            print(Path(log.name).read_text()[-3000:], file=sys.stderr)
            raise
        finally:
            for each in family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


def _await_health(url: str, process: psutil.Popen) -> None:
    deadline = time.monotonic() + 600
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.HTTPError):
            if httpx.get(f"{url}/api/v1/healthz").is_success:
                return
        time.sleep(0.5)
    raise RuntimeError("the server did not start")
