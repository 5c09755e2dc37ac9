"""What the policy's learner does alike on torch and on Megatron-Core."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from skyrl_train.checkpoints.exports import export_adapter, export_model
from skyrl_train.learners.base import Example, Objective, Pass
from skyrl_train.learners.passes import Found, Passes
from skyrl_train.learners.policy_losses import PolicyLosses
from skyrl_train.models.lora import MergedWeights
from skyrl_train.models.ranks import Ranks
from skyrl_train.packing.tree import Tree


class Policy(abc.ABC):
    """Mixed into a tree model, which sets these attributes first."""

    model: Any
    _passes: Passes
    _ranks: Ranks
    _state: Any  # a `TrainingState`

    def __init__(self, path: str, adapter: Any, moe_aux_loss_coef: float) -> None:
        """`path` is the base model's, and `adapter` is peft's wrapper around `model`, if that has one."""
        self._base_path, self.adapter = path, adapter
        if moe_aux_loss_coef:
            routers = (self.model.config.num_hidden_layers, self.model.config.num_experts)
            self._passes = replace(self._passes, router_coef=moe_aux_loss_coef, routers=routers)

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> Pass:
        return self._passes.train_policy(examples, objective, self._train)

    def weights(self) -> Mapping[str, Tensor]:
        """On several ranks each read is a collective."""
        return MergedWeights(self.model, self._state.read)

    def export(self, folder: Path) -> None:
        export_model(folder, self._base_path, self.model.config, self.weights(), self._ranks)

    def export_adapter(self, folder: Path) -> None:
        export_adapter(folder, self.adapter, self._state, self._ranks)

    @abc.abstractmethod
    def _train(self, trees: Sequence[Tree], losses: PolicyLosses, found: Found) -> None: ...
