"""Works out what a model costs to run, in arithmetic and in memory.

tests/gpu/test_memory.py holds the activations to what the learner really keeps.
"""

import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skyrl_train.models.head import CHUNK_LOGITS, GPU_CHUNK_LOGITS


@dataclass(frozen=True)
class Cost:
    """Estimates the arithmetic of a model's forward pass.

    It counts the products with weights, at two operations a weight.
    """

    body: int  # weights that each token is multiplied by
    head: int  # and each token that predicts one
    attention: int = 0  # multiplications for each key that a query sees

    @classmethod
    def of(cls, model: Any, shape: Callable[[str, Tensor], torch.Size] = lambda name, weight: weight.shape) -> "Cost":
        """Measures `model`. `shape` gives the shape of the whole weight, if the model holds only a part."""
        shapes = {name: shape(name, weight) for name, weight in model.model.layers.named_parameters("model.layers")}

        def used(name: str, size: torch.Size) -> int:
            return size[1:].numel() * model.config.num_experts_per_tok if ".experts." in name else size.numel()

        body = sum(used(name, size) for name, size in shapes.items() if len(size) > 1)
        attention = sum(2 * layer.self_attn.q_proj.out_features for layer in model.model.layers)
        return cls(body, model.lm_head.weight.numel(), attention)

    def forward(self, tokens: int, predictions: int, pairs: int = 0) -> int:
        """The floating-point operations of a forward pass.

        Without `pairs` of a query and a key, attention's own products are left out.
        """
        return 2 * (self.body * tokens + self.head * predictions + self.attention * pairs)


def peak_memory_gb(device: torch.device) -> float:
    """The most memory that the process has used so far: on the GPU if it trains on one."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


@dataclass(frozen=True)
class Activations:
    """Estimates the memory that one micro-batch's activations take on one device, in bytes."""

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
        """The most memory that is briefly added to `saved`: in the head, or later in a layer's backward pass."""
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
