"""Tree attention as the core attention of a Megatron-Core layer."""

from typing import Any

from jaxtyping import Float
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from skyrl_train.learners.megatron.micro_batch import MicroBatch


class TreeAttention(nn.Module):
    """It also rotates, by transformers' own angles, since a node's position is its depth and not its index."""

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
        packed_seq_params: MicroBatch,
        **unused: Any,
    ) -> Float[Tensor, "nodes 1 heads*dim"]:
        query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        query, key = (part.to(value.dtype) for part in apply_rotary_pos_emb(query, key, *packed_seq_params.rotation))
        return packed_seq_params.piece.layout.attend(query, key, value, self._scale).permute(2, 0, 1, 3).flatten(2)
