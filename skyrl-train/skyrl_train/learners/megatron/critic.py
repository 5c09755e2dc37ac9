"""The critic on Megatron-Core."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Objective, Pass
from skyrl_train.learners.megatron.tree_model import MegatronTreeModel, Setup
from skyrl_train.learners.mini_batch_loss import ValueLoss
from skyrl_train.learners.passes import Found
from skyrl_train.learners.torch_critic import add_value_head
from skyrl_train.learners.tree_piece import Piece
from skyrl_train.packing.tree import Tree


class MegatronCritic(MegatronTreeModel):
    """A target's score is the value of the state that it was drawn in. The value head starts at zero."""

    def __init__(self, path: str, stock: Any, optimizer: OptimizerConfig, setup: Setup) -> None:
        add_value_head(stock, "cpu")
        super().__init__(path, stock, optimizer, setup)

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> Pass:
        return self._passes.train_critic(examples, objective, self._train)

    def _score(self, trees: Sequence[Tree], temperature: float, found: Found) -> None:
        self._run(trees, found, lambda piece, hidden: found.add(piece.targets, self._values(piece, hidden)))

    def _train(self, trees: Sequence[Tree], losses: ValueLoss, found: Found) -> None:
        def finish(piece: Piece, hidden: Tensor) -> Tensor:
            values = self._values(piece, hidden)
            loss = losses.over(piece.targets)(values)
            found.add(piece.targets, values, loss=loss)
            return loss

        self._run(trees, found, finish)

    def _values(self, piece: Piece, hidden: Tensor) -> Tensor:
        return self._gpt.output_layer(hidden.float())[:, 0].index_select(0, piece.rows)
