"""The policy's learner on Megatron-Core."""

from collections.abc import Sequence
from typing import Any

from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.megatron.tree_model import MegatronTreeModel, Setup
from skyrl_train.learners.passes import Found
from skyrl_train.learners.policy import Policy
from skyrl_train.learners.policy_losses import PolicyLosses
from skyrl_train.learners.tree_piece import Piece
from skyrl_train.models import head
from skyrl_train.packing.tree import Tree


class MegatronLearner(MegatronTreeModel, Policy):
    """Without an optimizer it only scores, and keeps its weights in the compute type."""

    def __init__(
        self,
        path: str,
        stock: Any,
        optimizer: OptimizerConfig | None,
        setup: Setup,
        adapter: Any = None,
        *,
        moe_aux_loss_coef: float = 0.0,
    ) -> None:
        MegatronTreeModel.__init__(self, path, stock, optimizer, setup)
        Policy.__init__(self, path, adapter, moe_aux_loss_coef)

    def _score(self, trees: Sequence[Tree], temperature: float, found: Found) -> None:
        def finish(piece: Piece, hidden: Tensor) -> None:
            found.add(
                piece.targets, *head.score(hidden, self._head(), head.Edges(piece.rows, piece.labels, temperature))
            )

        self._run(trees, found, finish)

    def _train(self, trees: Sequence[Tree], losses: PolicyLosses, found: Found) -> None:
        def finish(piece: Piece, hidden: Tensor) -> Tensor:
            inputs = hidden, self._head(), head.Edges(piece.rows, piece.labels, losses.temperature)
            chunk_loss = losses.over(piece.targets, lambda: head.score(*inputs)[0])
            loss, scores, entropies = head.score_with_loss(*inputs, chunk_loss)
            found.add(piece.targets, scores, entropies, loss)
            return loss

        self._run(trees, found, finish, losses.router)

    def _head(self) -> Tensor:
        """Whole, so that each tensor-parallel rank scores its own nodes a chunk at a time, with no logits to send."""
        tied = self._gpt.share_embeddings_and_output_weights
        part = self._gpt.shared_embedding_or_output_weight() if tied else self._gpt.output_layer.weight
        if self._groups.tp.size() == 1:
            return part
        return gather_from_sequence_parallel_region(part, group=self._groups.tp)[: self.model.config.vocab_size]
