"""Launching engines on this machine, without Ray."""

import os
import secrets
from pathlib import Path
from typing import Self

import torch

from skyrl_train.config import SkyRLConfig
from skyrl_train.error import ConfigError
from skyrl_train.models.hardware import can_use_gpu
from skyrl_train.placement.child import Child
from skyrl_train.placement.launcher import Command


class LocalLauncher:
    """The engines take the GPUs in order. The learner shares the first, unless they never sleep."""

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
