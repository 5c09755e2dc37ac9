"""The Ray actor that holds one bundle, and runs programs on it."""

import os
import shutil
from pathlib import Path

import ray

from skyrl_train.placement.child import Child, free_port
from skyrl_train.placement.launcher import Command
from skyrl_train.placement.user_code import Installed, UserCode


class Station:
    """Ranks and engines are the same programs as without Ray, in child processes, which end with the actor."""

    def __init__(self, code: UserCode, logs: Path) -> None:
        self._host, self._logs, self._code = ray.util.get_node_ip_address(), logs, code.install()
        self._gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        self._children: list[Child] = []

    def describe(self) -> tuple[str, int, Installed]:
        """Its address, a free port there, and where the user's code is."""
        return self._host, free_port(self._host), self._code

    def gpu_bytes(self) -> int | str:
        """The memory of its first GPU, or why torch cannot use that."""
        from skyrl_train.models import hardware  # torch takes seconds to import, and a run on CPUs never asks

        return hardware.gpu_bytes() if hardware.can_use_gpu() else hardware.why_no_gpu() or "torch finds no GPU"

    def start(self, name: str, command: Command, devices: range, threads: int) -> str:
        environment = {
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpus[devices.start : devices.stop]),
            "OMP_NUM_THREADS": str(threads),
            "PYTHONPATH": os.pathsep.join(filter(None, [*self._code.search_path, os.environ.get("PYTHONPATH")])),
        }
        self._children.append(Child(name, command, self._host, self._logs, environment))
        return self._children[-1].url

    def endings(self) -> dict[str, tuple[int, str]]:
        """The exit status and the account of each program that has ended, by name."""
        return {child.name: (child.status or 0, ended) for child in self._children if (ended := child.ended())}

    def stop(self) -> None:
        for child in self._children:
            child.interrupt()
        for child in self._children:
            child.stop()
        if self._code.root:
            shutil.rmtree(self._code.root, ignore_errors=True)
