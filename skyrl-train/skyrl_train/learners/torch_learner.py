"""The policy's learner on torch: in one process, or with a `Sharding` on each of several ranks."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Pass
from skyrl_train.learners.passes import Found
from skyrl_train.learners.policy import Policy
from skyrl_train.learners.policy_losses import PolicyLosses
from skyrl_train.learners.sharding import Sharding
from skyrl_train.learners.tree_model import Execution, TreeModel
from skyrl_train.learners.tree_piece import Piece
from skyrl_train.models import head
from skyrl_train.models.lora import adapter_off
from skyrl_train.models.router_loss import check_router_loss, expert_loads, recorded_routes
from skyrl_train.packing.tree import Tree


class TorchLearner(TreeModel, Policy):
    """Trains a model from `load_policy`, and if `add_adapter` gave one, only its `adapter`."""

    def __init__(
        self,
        model: Any,
        optimizer: OptimizerConfig | None,
        execution: Execution,
        adapter: Any = None,
        *,
        moe_aux_loss_coef: float = 0.0,
        sharding: Sharding | None = None,
    ) -> None:
        check_router_loss(model.config, moe_aux_loss_coef)
        TreeModel.__init__(self, model, optimizer, execution, sharding)
        Policy.__init__(self, model.name_or_path, adapter, moe_aux_loss_coef)

    def _score(self, trees: Sequence[Tree], temperature: float, found: Found) -> None:
        def score(piece: Piece) -> tuple[Tensor, Tensor]:
            return head.score(*self._head_inputs(piece, temperature))

        for piece in self._pieces(trees):
            with recorded_routes(self.model, found.loads is not None) as routes:
                found.add(piece.targets, *self._sharding.run(functools.partial(score, piece)))
            if found.loads is not None:
                for layer, (logits, chosen) in routes.items():
                    found.loads[layer] += expert_loads(chosen, piece.uses, logits.shape[1])

    def _train(self, trees: Sequence[Tree], losses: PolicyLosses, found: Found) -> None:
        for piece in self._pieces(trees):
            loss, scores, entropies = self._sharding.run(functools.partial(self._loss, piece, losses))
            loss.backward()
            found.add(piece.targets, scores, entropies, loss)

    def _loss(self, piece: Piece, losses: PolicyLosses) -> tuple[Tensor, Tensor, Tensor]:
        with recorded_routes(self.model, losses.router is not None) as routes:
            inputs = self._head_inputs(piece, losses.temperature)
        chunk_loss = losses.over(piece.targets, lambda: head.score(*inputs)[0])
        loss, scores, entropies = head.score_with_loss(*inputs, chunk_loss)
        if losses.router is not None:
            loss = loss + sum(losses.router.part(layer, logits, piece.uses) for layer, (logits, _) in routes.items())
        return loss, scores, entropies

    def _head_inputs(self, piece: Piece, temperature: float) -> tuple[Tensor, Tensor, head.Edges]:
        edges, dtype = head.Edges(piece.rows, piece.labels, temperature), self._execution.dtype
        return self._hidden(piece).to(dtype), self.model.lm_head.weight.to(dtype), edges


@dataclass(frozen=True)
class WithoutAdapter:
    """The reference of a LoRA run, which takes no memory of its own."""

    learner: TorchLearner

    def forward(self, examples: Sequence[Example], temperature: float) -> Pass:
        with adapter_off(self.learner.model):
            return self.learner.forward(examples, temperature)
