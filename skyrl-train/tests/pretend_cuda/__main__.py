"""python -m pretend_cuda [--driver-only] (-m MODULE | SCRIPT) [ARGUMENT]...

Runs a Python program on the pretend device, offline. With --driver-only, torch believes in a GPU but cannot run on it.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import pretend_cuda


def start_again_with_the_driver():
    """Only a library that is loaded first can take the place of one of torch's own functions."""
    with tempfile.TemporaryDirectory(prefix="pretend-cuda-") as folder:
        library = f"{folder}/libcuda.so.1"
        source = Path(__file__).with_name("driver.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
        variables = {pretend_cuda.VARIABLE: folder, "LD_PRELOAD": library}
        variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": folder, "HF_HUB_CACHE": folder}  # nothing is cached, either
        # torch 2.11 fails an assertion when two threads are the first to send one operator to a dispatch mode.
        variables["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        command = [sys.executable, "-m", "pretend_cuda", *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | variables).returncode


def main(words):
    from pretend_cuda import runtime

    runtime.install_driver()
    if words[0] == "--driver-only":
        return run(words[1:])
    runtime.install_device()
    with runtime.in_this_thread():
        return run(words)


def run(words):
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, str(Path(words[0]).parent)
        runpy.run_path(words[0], run_name="__main__")


if len(sys.argv) < 2:
    sys.exit(__doc__)
sys.exit(main(sys.argv[1:]) if pretend_cuda.is_on() else start_again_with_the_driver())
