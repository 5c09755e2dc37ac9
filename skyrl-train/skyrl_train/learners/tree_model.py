"""What the policy's learner and the critic share: a model run over prefix trees, and its optimizer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from skyrl_train.checkpoints.tensors import load_training_state, load_weights, save_training_state
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example
from skyrl_train.models.cost import Cost
from skyrl_train.models.tree_attention import TreeLayout
from skyrl_train.packing.pack import pack
from skyrl_train.packing.tree import Tree


@dataclass(frozen=True)
class Execution:
    """How a model is run. None of it changes the result, beyond rounding."""

    token_budget: int | None = None
    dtype: torch.dtype = torch.float32
    gradient_checkpointing: bool = False

    def budget(self, device: torch.device, longest: int) -> int:
        """The longest sequence must fit anyway, and without room beside it its siblings would repeat its stem."""
        usual = 1024 if device.type == "cpu" else 8192
        return self.token_budget or max(usual, longest + usual // 2)


class TreeModel:
    """Weights, gradients and optimizer state stay float32, whatever the compute type."""

    def __init__(self, model: Any, optimizer: OptimizerConfig | None, execution: Execution) -> None:
        self.model, self.cost = model.train(), Cost.of(model)
        self._device: torch.device = model.device
        self._execution, self.updates = execution, 0
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # Forward, the inputs' gradient, and unless the weights are frozen under an adapter, theirs.
        self._passes = 3 if model.model.embed_tokens.weight.requires_grad else 2
        self._optimizer, self._max_grad_norm = None, 0.0
        if optimizer is not None:
            self._max_grad_norm = optimizer.max_grad_norm
            self._optimizer = torch.optim.AdamW(
                self._trained, betas=optimizer.adam_betas, weight_decay=optimizer.weight_decay, fused=True
            )
            # Kept for good. AdamW skips a parameter without a gradient, which would make skipping an example visible.
            for parameter in self._trained:
                parameter.grad = torch.zeros_like(parameter)
            if execution.gradient_checkpointing:
                model.activation_checkpointing_enable()

    def optim_step(self, lr: float) -> float:
        assert self._optimizer is not None
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in self._trained])
        if not math.isfinite(norm):
            self._optimizer.zero_grad(set_to_none=False)
            return norm.item()
        if norm > self._max_grad_norm > 0:
            torch.nn.utils.clip_grads_with_norm_(self._trained, self._max_grad_norm, norm)
        self._optimizer.param_groups[0]["lr"] = lr
        self.updates += 1
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=False)
        return norm.item()

    def save(self, folder: Path) -> None:
        assert self._optimizer is not None
        save_training_state(folder, self.model, self._optimizer)

    def load(self, folder: Path) -> None:
        if self._optimizer is None:
            load_weights(folder, self.model)
        else:
            load_training_state(folder, self.model, self._optimizer)

    def _pack(self, examples: Sequence[Example]) -> list[Tree]:
        paths = [path for example in examples for path in example.paths]
        return list(
            pack(paths, self._execution.budget(self._device, max((len(path.ids) for path in paths), default=0)))
        )

    def _run(self, tree: Tree) -> tuple[Float[Tensor, "rows hidden"], Int64[Tensor, " edges"]]:
        """The hidden states that predict a target, and for each edge the row that it leaves."""
        ids, positions, nodes = (
            torch.from_numpy(a).to(self._device) for a in (tree.ids, tree.positions, tree.edge_nodes)
        )
        layout, dtype = TreeLayout(tree.runs, self._device), self._execution.dtype
        with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
            output = self.model.model(ids[None], position_ids=positions[None], use_cache=False, tree=layout)
        predictors, rows = nodes.unique_consecutive(return_inverse=True)
        return output.last_hidden_state[0].index_select(0, predictors), rows

    def _work(self, trees: Sequence[Tree], *, backward: bool) -> tuple[int, int]:
        """Tokens computed, and floating-point operations."""
        tokens, predictions = sum(map(len, trees)), sum(len(set(tree.edge_nodes.tolist())) for tree in trees)
        return tokens, self.cost.forward(tokens, predictions) * (self._passes if backward else 1)
