"""The critic on torch: in one process, or with a `Sharding` on each of several ranks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Objective, Pass
from skyrl_train.learners.mini_batch_loss import ValueLoss
from skyrl_train.learners.passes import Found
from skyrl_train.learners.sharding import Sharding
from skyrl_train.learners.tree_model import Execution, TreeModel
from skyrl_train.learners.tree_piece import Piece
from skyrl_train.packing.tree import Tree


def add_value_head(model: Any, device: Any) -> None:
    """In the place of the model's own head. It starts at zero."""
    model.lm_head = nn.Linear(model.config.hidden_size, 1, device=device)
    for parameter in model.lm_head.parameters():
        nn.init.zeros_(parameter)


class TorchCritic(TreeModel):
    """A target's score is the value of the state that it was drawn in."""

    def __init__(
        self, model: Any, optimizer: OptimizerConfig, execution: Execution, *, sharding: Sharding | None = None
    ) -> None:
        if sharding is None:  # else it had to be there to be sharded
            add_value_head(model, model.device)
        super().__init__(model, optimizer, execution, sharding)

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> Pass:
        return self._passes.train_critic(examples, objective, self._train)

    def _score(self, trees: Sequence[Tree], temperature: float, found: Found) -> None:
        for piece in self._pieces(trees):
            found.add(piece.targets, self._sharding.run(functools.partial(self._values, piece)))

    def _train(self, trees: Sequence[Tree], losses: ValueLoss, found: Found) -> None:
        for piece in self._pieces(trees):
            values = self._sharding.run(functools.partial(self._values, piece))
            loss = losses.over(piece.targets)(values)
            loss.backward()
            found.add(piece.targets, values, loss=loss)

    def _values(self, piece: Piece) -> Tensor:
        head = self.model.lm_head
        values = F.linear(self._hidden(piece).float(), head.weight.float(), head.bias.float())
        return values[:, 0].index_select(0, piece.rows)
