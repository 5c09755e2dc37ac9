"""A torch model's weights and their optimizer, however they are sharded."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from skyrl_train.checkpoints.tensors import MOMENTS, Part, frozen_digest
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.sharding import Sharding


class TorchState:
    """A `TrainingState`. AdamW works on each rank's own shares, as plain tensors."""

    def __init__(self, model: Any, config: OptimizerConfig | None, sharding: Sharding) -> None:
        self._sharding, self._config = sharding, config
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        self._trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._shares = {name: sharding.local(parameter) for name, parameter in self._trained.items()}
        self.shapes = {name: sharding.shape(name, parameter) for name, parameter in self._trained.items()}
        if config is not None:
            self._optimizer = torch.optim.AdamW(
                self._shares.values(), betas=config.adam_betas, weight_decay=config.weight_decay, fused=True
            )
            # Kept for good. AdamW skips a parameter without a gradient, which would make skipping an example visible.
            for parameter in self._trained.values():
                parameter.grad = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clears the gradient, after applying it if its norm, which is returned, is finite."""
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
        return frozen_digest(self.read(name) for name in self._frozen)

    def read(self, name: str, part: Part = "weight") -> Tensor:
        return self._sharding.whole(name, self._local(name, part))

    def write(self, name: str, part: Part, whole: Tensor) -> None:
        self._local(name, part).copy_(self._sharding.share(name, whole))

    def restart_optimizer(self, steps: int) -> None:
        self._optimizer.state.clear()
        for share in self._shares.values() if steps else ():
            moments = {part: torch.zeros_like(share) for part in MOMENTS}
            self._optimizer.state[share] = {"step": torch.tensor(float(steps), device=share.device), **moments}

    def _local(self, name: str, part: Part) -> Tensor:
        if part == "weight":
            return self._sharding.local(self._parameters[name])
        return self._optimizer.state[self._shares[name]][part]
