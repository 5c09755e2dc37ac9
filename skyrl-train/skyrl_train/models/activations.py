"""The memory that a training pass takes beyond the weights, worked out from the model's config.

tests/gpu/test_memory.py holds it to what the learner really keeps.
"""

from dataclasses import dataclass
from typing import Any

import torch

from skyrl_train.models.head import CHUNK_LOGITS, GPU_CHUNK_LOGITS


@dataclass(frozen=True)
class Activations:
    """Of one micro-batch on one device, in bytes."""

    model: Any  # its config
    tokens: int
    device: torch.device
    dtype: torch.dtype
    lora_rank: int
    recomputes: bool
    autocast: bool  # whether the weights are float32 and cast as they are used; FSDP2's and Megatron-Core's are not

    def saved(self) -> float:
        """What autograd holds when the forward pass ends."""
        inputs = 4 * self.tokens * self.model.hidden_size
        last_norm = inputs * (2 if self.lora_rank else 3)
        return self.model.num_hidden_layers * (inputs if self.recomputes else self.layer()) + last_norm

    def transient(self) -> float:
        """The most that comes on top of that: in the head, or later in a layer's backward pass."""
        return max(self._head(), (2 if self.recomputes else 1) * self.layer())

    def layer(self) -> float:
        """What one layer keeps for its backward pass."""
        model, size, lora = self.model, self.dtype.itemsize, self.lora_rank > 0
        hidden, head_size = model.hidden_size, getattr(model, "head_dim", None)
        head_size = head_size or hidden // model.num_attention_heads
        queries, keys = head_size * model.num_attention_heads, head_size * model.num_key_value_heads
        weights = 2 * hidden * (queries + keys)

        token = 2 * 4 * hidden  # the two norms' inputs
        token += 2 * 4 * hidden if size == 4 else 5 * size * hidden  # their outputs, cast anew for each projection
        token += 2 * size * (queries + keys)  # attention's inputs and output
        if self.device.type == "cuda":
            token += size * queries  # that output again, in the order in which the next projection reads it
        if model.model_type in ("qwen3", "qwen3_moe"):
            token += (4 if lora else 4 + size) * (queries + keys)  # the heads' norms
        if model.model_type == "qwen3_moe":  # autocast does not reach the experts' grouped product
            expert = 2 * hidden + 4 * model.moe_intermediate_size
            token += (4 if self.autocast else size) * model.num_experts_per_tok * expert
        else:
            token += (4 if lora else 2) * size * model.intermediate_size
            weights += 3 * hidden * model.intermediate_size
        return self.tokens * token + self._copied(weights)

    def _head(self) -> float:
        weights = self.model.vocab_size * self.model.hidden_size
        if self.device.type == "cpu":  # oneDNN copies the operands of a product
            return 4 * (3 * CHUNK_LOGITS + (0 if self.lora_rank else 3 * weights)) + self._copied(weights)
        logits = min(GPU_CHUNK_LOGITS, self.tokens * self.model.vocab_size)
        # A chunk's logits and logprobs, while the last chunk's and their gradient are still there.
        return (4 * 4 + self.dtype.itemsize) * logits + (0 if self.lora_rank else 4 * weights) + self._copied(weights)

    def _copied(self, weights: int) -> int:
        return weights * self.dtype.itemsize if self.autocast and self.dtype != torch.float32 else 0
