"""A torch learner's weights and optimizer: it takes the optimizer step, and is what a checkpoint reads and writes."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from skyrl_train.checkpoints.shards import Shard
from skyrl_train.checkpoints.tensors import (
    MOMENTS,
    Part,
    frozen_digest,
)
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.sharding import Sharding
from skyrl_train.models.anatomy import shape_of
from skyrl_train.models.loading import quantization_of, read_config
from skyrl_train.models.lora import base_name
from skyrl_train.models.stored_weights import StoredWeights


class TorchState:
    """Holds a torch learner's weights and optimizer, as a `TrainingState`.

    AdamW works on each rank's own shares, as plain tensors.
    """

    def __init__(self, model: Any, config: OptimizerConfig | None, sharding: Sharding) -> None:
        self._model, self._sharding, self._config = model, sharding, config
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        self._rounded = any(self._parameters[name].dtype != torch.float32 for name in self._frozen)
        self._trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._shares = {name: sharding.local(parameter) for name, parameter in self._trained.items()}
        self.shapes = {name: shape_of(parameter) for name, parameter in self._trained.items()}
        if config is not None:
            self._optimizer = torch.optim.AdamW(
                self._shares.values(), betas=config.adam_betas, weight_decay=config.weight_decay, fused=True
            )
            # Kept for good. AdamW skips a parameter without a gradient, which would make skipping an example visible.
            for parameter in self._trained.values():
                parameter.grad = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Takes an optimizer step, clears the gradient and returns its norm.

        A norm that is not finite skips the step.
        """
        assert self._config is not None
        gradients = {}
        for name, parameter in self._trained.items():  # FSDP may have moved them since
            self._shares[name].data = self._sharding.local(parameter)
            self._shares[name].grad = gradients[name] = self._sharding.local(parameter.grad)
        norm = self._sharding.finish_gradients(gradients)
        if math.isfinite(norm):
            if norm > self._config.max_grad_norm > 0:
                torch.nn.utils.clip_grads_with_norm_(self._shares.values(), self._config.max_grad_norm, norm)
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=False)
        return norm.item()

    @property
    def steps(self) -> int:
        return int(next(iter(self._optimizer.state.values()), {"step": 0})["step"])

    @functools.cached_property
    def frozen(self) -> str:
        """The digest of the files' own numbers, so that it does not depend on the type that they are held in."""
        held = {name: self._parameters[name] for name in self._frozen}
        if not self._rounded:
            return frozen_digest(map(self.read, held))
        if quantization_of(read_config(self._model.name_or_path)):
            return frozen_digest(weight.data for weight in held.values() if not weight.is_floating_point())
        return frozen_digest(map(self._read_from_files, held))

    def read_unrounded(self, name: str) -> Tensor:
        """A whole weight. If the frozen ones are held in fewer bits than float32, they come from the files."""
        if not self._rounded or name not in self._parameters or self._parameters[name].requires_grad:
            return self.read(name)
        return self._read_from_files(name).to(self._sharding.device)

    def _read_from_files(self, name: str) -> Tensor:
        return self._files.read(base_name(name), self._files.shapes[base_name(name)])

    @functools.cached_property
    def _files(self) -> StoredWeights:
        return StoredWeights(self._model.name_or_path, read_config(self._model.name_or_path))

    def read(self, name: str) -> Tensor:
        if name not in self._parameters:  # every rank has the whole of a buffer
            return self._model.get_buffer(name)
        return self._sharding.whole(name, self._local(name, "weight"))

    def shards(self, name: str, part: Part, *, once: bool) -> list[Shard]:
        return [self._sharding.shard(name, self._local(name, part), once=once)]

    def restart_optimizer(self, steps: int) -> None:
        self._optimizer.state.clear()
        for share in self._shares.values() if steps else ():
            moments = {part: torch.zeros_like(share) for part in MOMENTS}
            self._optimizer.state[share] = {"step": torch.tensor(float(steps), device=share.device), **moments}

    def _local(self, name: str, part: Part) -> Tensor:
        if part == "weight":
            return self._sharding.local(self._parameters[name])
        return self._optimizer.state[self._shares[name]][part]
