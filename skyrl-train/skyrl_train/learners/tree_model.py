"""What the policy's learner and the critic share: a model run over prefix trees, and its optimizer."""

import abc
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from skyrl_train.checkpoints.tensors import load_training_state, save_training_state
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Pass
from skyrl_train.learners.passes import Found, Passes
from skyrl_train.learners.sharding import Sharding
from skyrl_train.learners.torch_state import TorchState
from skyrl_train.learners.tree_piece import Piece
from skyrl_train.models.cost import Cost
from skyrl_train.models.tree_attention import Kernel, choose_kernel
from skyrl_train.packing.tree import Tree


@dataclass(frozen=True)
class Execution:
    """How a model is run. None of it changes the result, beyond rounding."""

    token_budget: int | None = None
    dtype: torch.dtype = torch.float32
    gradient_checkpointing: bool = False
    attention: Kernel | None = None  # None: the best that works

    def budget(self, device: torch.device, longest: int) -> int:
        """The longest sequence must fit anyway, and without room beside it its siblings would repeat its stem."""
        return self.token_budget or max(_usual_nodes(device), longest + _usual_nodes(device) // 2)

    def recomputes(self, device: torch.device, nodes: int) -> bool:
        """Whether the backward pass works out a tree's activations again. For a very long sequence it always does."""
        return self.gradient_checkpointing or nodes > self.kept_nodes(device)

    def kept_nodes(self, device: torch.device) -> int:
        """Of the largest tree that is not recomputed unasked."""
        return max(self.token_budget or 0, 2 * _usual_nodes(device))


def _usual_nodes(device: torch.device) -> int:
    return 1536 if device.type == "cpu" else 8192


class TreeModel(abc.ABC):
    """Weights, gradients and optimizer state stay float32, whatever the compute type."""

    def __init__(
        self, model: Any, optimizer: OptimizerConfig | None, execution: Execution, sharding: Sharding | None = None
    ) -> None:
        self.model, self.updates = model.train(), 0
        self._sharding = sharding = sharding or Sharding(model.device)
        self._ranks, self._execution, self._trains = sharding.replicas.ranks, execution, optimizer is not None
        self._state = TorchState(model, optimizer, sharding)
        self.cost = Cost.of(model, sharding.shape)
        head_size = model.model.layers[0].self_attn.head_dim
        self.kernel = execution.attention or choose_kernel(sharding.device, execution.dtype, head_size)
        budget = functools.partial(execution.budget, sharding.device)
        backward_passes = 2 if model.model.embed_tokens.weight.requires_grad else 1
        self._passes = Passes(self._score, self.cost, budget, sharding.replicas, backward_passes)
        if self._trains:
            # The engines' extras bring older releases of transformers, which have only the second name.
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})

    def forward(self, examples: Sequence[Example], temperature: float = 1.0) -> Pass:
        result = self._passes.forward(examples, temperature)
        self._free_cache()
        return result

    def optim_step(self, lr: float) -> float:
        norm = self._state.step(lr)
        self.updates += math.isfinite(norm)
        self._free_cache()
        return norm

    def save(self, folder: Path) -> None:
        save_training_state(folder, self._state, self._ranks)

    def load(self, folder: Path) -> None:
        load_training_state(folder, self._state, self.model.name_or_path, self._ranks, optimizer=self._trains)
        self._free_cache()

    @abc.abstractmethod
    def _score(self, trees: Sequence[Tree], temperature: float, found: Found) -> None: ...

    def _pieces(self, trees: Sequence[Tree]) -> Iterator[Piece]:
        for tree in trees:
            # Our models have no dropout, so the mode only turns their checkpointing on and off.
            self.model.train(self._execution.recomputes(self._sharding.device, len(tree)))
            yield self._sharding.piece(tree, self.kernel)
        self._sharding.end_pass()

    def _hidden(self, piece: Piece) -> Float[Tensor, "rows hidden"]:
        """Of the nodes that predict a target."""
        dtype, ids, positions = self._execution.dtype, piece.ids[None], piece.positions[None]
        # Each weight is used once, so autocast's cache would only hold a copy of the whole model until the pass ends.
        with torch.autocast(self._sharding.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            output = self.model.model(ids, position_ids=positions, use_cache=False, tree=piece.layout)
        return output.last_hidden_state[0].index_select(0, piece.predictors)

    def _free_cache(self) -> None:
        """An engine on the same GPU may be about to wake."""
        if self._sharding.device.type == "cuda":
            torch.cuda.empty_cache()
