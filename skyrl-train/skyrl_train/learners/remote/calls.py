"""What one rank does for each call."""

import gc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from skyrl_train.error import ConfigError, TrainingError
from skyrl_train.learners.remote import wire
from skyrl_train.models.cost import peak_memory_gb
from skyrl_train.weight_sync.sender import Sender

type Build = Callable[[list[str]], dict[str, Any]]  # from roles to their learners


class Calls:
    """`open` starts a run on fresh learners and ends the one before, so no run can inherit another's weights."""

    def __init__(self, build: Build, settings: Mapping[str, Any], device: torch.device, *, first: bool) -> None:
        self._build, self._settings, self._device, self._first = build, settings, device, first
        self._run: str | None = None
        self._learners: dict[str, Any] = {}
        self._sender: Sender | None = None

    def __call__(self, data: bytes) -> bytes:
        call, tensors = wire.decode(data)
        if call["method"] == "open":
            self._open(call)
            return wire.encode({})
        if call["run"] != self._run:
            raise TrainingError("the trainer was restarted, or another run has taken it over")
        learner = self._learners[call["role"]]
        answer, tensors = self._carry_out(learner, call, tensors)
        state = {"updates": getattr(learner, "updates", 0), "peak_memory_gb": peak_memory_gb(self._device)}
        return wire.encode({"answer": answer, **state}, tensors)

    def _open(self, call: dict[str, Any]) -> None:
        if not Path(call["marker"]).exists():
            folder = Path(call["marker"]).parent
            raise ConfigError(f"the learners cannot see {folder}; put trainer.output_dir where every node can")
        theirs = call["settings"]
        for key in sorted(theirs.keys() | self._settings.keys()):
            if theirs.get(key) != self._settings.get(key):
                raise ConfigError(
                    f"{key} is {theirs.get(key)!r} here, and {self._settings.get(key)!r} on the trainer; "
                    "give both commands the same settings"
                )
        self._run, self._learners, self._sender = None, {}, None
        gc.collect()
        self._learners, self._run = self._build(call["roles"]), call["run"]

    def _carry_out(self, learner: Any, call: dict[str, Any], tensors: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        match call["method"]:
            case "forward":
                return self._found(learner.forward(wire.unpack_examples(tensors), call["temperature"]))
            case "forward_backward":
                objective = wire.OBJECTIVE.validate_python(call["objective"])
                return self._found(learner.forward_backward(wire.unpack_examples(tensors), objective))
            case "optim_step":
                return learner.optim_step(call["lr"]), {}
            case "save" | "load" | "export" as method:
                return getattr(learner, method)(Path(call["folder"])), {}
            case "send":
                self._sender = self._sender or Sender(learner, self._first)
                return self._sender(call["order"]), {}
            case unknown:
                raise TrainingError(f"a learner has no method '{unknown}'")

    def _found(self, result: Any) -> tuple[Any, dict[str, Any]]:
        return wire.pack_pass(result) if self._first else (None, {})
