"""Gives Megatron-Core's layers our tree attention and our load-balancing loss."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Float
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from skyrl_train.error import ConfigError
from skyrl_train.learners.passes import RankOutputs
from skyrl_train.learners.sharding import MicroBatch
from skyrl_train.models.router_loss import RouterLoss
from skyrl_train.models.routes import KEY, ForcedChoice


@dataclass(kw_only=True)
class MegatronBatch(PackedSeqParams):
    """Carries a micro-batch through Megatron-Core's layers.

    It is given as `packed_seq_params`, which reaches each layer's attention and router, when it is recomputed too.
    """

    micro_batch: MicroBatch  # the nodes that this rank has between the layers
    ids: Tensor  # the nodes that it shares with its tensor-parallel ranks
    rotation: tuple[Tensor, Tensor]  # their cosines and sines
    outputs: RankOutputs
    router: RouterLoss | None
    counted: set[int] = field(default_factory=set)  # the layers whose part of that loss is in `outputs`


class TreeAttention(nn.Module):
    """Tree attention, as a Megatron-Core module.

    It also rotates, by transformers' own angles, since a node's position is its depth and not its index.
    """

    def __init__(self, softmax_scale: float, **unused: Any) -> None:
        super().__init__()
        self._scale = softmax_scale

    def forward(
        self,
        query: Float[Tensor, "nodes 1 heads dim"],
        key: Float[Tensor, "nodes 1 kv_heads dim"],
        value: Float[Tensor, "nodes 1 kv_heads dim"],
        attention_mask: None,
        *,
        packed_seq_params: MegatronBatch,
        **unused: Any,
    ) -> Float[Tensor, "nodes 1 heads*dim"]:
        query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        query, key = (part.to(value.dtype) for part in apply_rotary_pos_emb(query, key, *packed_seq_params.rotation))
        return (
            packed_seq_params.micro_batch.layout.attend(query, key, value, self._scale).permute(2, 0, 1, 3).flatten(2)
        )


class BalancedRouter(TopKRouter):
    def routing(self, logits: Tensor, *, packed_seq_params: MegatronBatch, **options: Any) -> tuple[Tensor, Tensor]:
        """The weights of the chosen experts, and a mask of them. Both are [nodes, experts]."""
        batch, layer = packed_seq_params, self.layer_number - 1
        routes = batch.micro_batch.routes
        with contextlib.nullcontext() if routes is None else ForcedChoice(routes[:, layer], logits.shape[-1]) as forced:
            weights, chosen = super().routing(logits, packed_seq_params=packed_seq_params, **options)
        if forced is not None and forced.chosen is None:
            raise ConfigError(f"{KEY} is set, and this release of Megatron-Core hides its routing")
        if batch.outputs.loads is not None:
            batch.outputs.loads[layer] += (chosen * batch.micro_batch.uses[:, None]).sum(0).cpu()
        if batch.router is None:
            return weights, chosen
        part = batch.router.part(layer, logits[:, 0], batch.micro_batch.uses)
        if layer not in batch.counted:
            batch.counted.add(layer)
            batch.outputs.loss += part.item()
        return MoEAuxLossAutoScaler.apply(weights, part), chosen  # only the last stage has a loss to add it to
