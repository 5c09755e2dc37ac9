"""Megatron-Core's router, with our load-balancing loss."""

from typing import Any

from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from skyrl_train.learners.megatron.micro_batch import MicroBatch


class BalancedRouter(TopKRouter):
    def routing(self, logits: Tensor, *, packed_seq_params: MicroBatch, **options: Any) -> tuple[Tensor, Tensor]:
        """The weights of the chosen experts, and a mask of them. Both are [nodes, experts]."""
        weights, chosen = super().routing(logits, packed_seq_params=packed_seq_params, **options)
        batch, layer = packed_seq_params, self.layer_number - 1
        if batch.found.loads is not None:
            batch.found.loads[layer] += (chosen * batch.piece.uses[:, None]).sum(0).cpu()
        if batch.router is None:
            return weights, chosen
        part = batch.router.part(layer, logits[:, 0], batch.piece.uses)
        if layer not in batch.counted:
            batch.counted.add(layer)
            batch.found.loss += part.item()
        return MoEAuxLossAutoScaler.apply(weights, part), chosen  # only the last stage has a loss to add it to
