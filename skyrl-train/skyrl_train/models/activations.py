"""Estimates the memory that a micro-batch's activations take.

It counts for uncompiled layers, which keep more than compiled ones, since a run may have to fall back on them.
tests/gpu/test_memory.py holds it to what the learner really keeps.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from skyrl_train.models.anatomy import attention_heads, blocks, expert_counts, is_recurrent, mixture_in
from skyrl_train.models.head import CHUNK_LOGITS, GPU_CHUNK_LOGITS

RECURRENT_COPIES = 12  # of its projections' outputs, in float32, that a recurrent layer's plain torch code keeps


@dataclass(frozen=True)
class Activations:
    """One micro-batch's activations on one device, in bytes."""

    model: Any  # its skeleton
    tokens: int
    device: torch.device
    dtype: torch.dtype
    lora_rank: int
    recomputes: bool
    autocast: bool  # whether the weights are float32 and cast as they are used; frozen and sharded ones are not
    split: bool = False  # by tensor parallelism, under which an MLP keeps all of its wide activations

    def saved(self) -> float:
        """What autograd holds when the forward pass ends."""
        inputs = 4 * self.tokens * self._embedding.shape[1]
        last_norm = inputs * (2 if self.lora_rank else 3)
        return sum(inputs if self.recomputes else layer for layer in self._layers) + last_norm

    def transient(self) -> float:
        """The most memory that is briefly added to `saved`: in the head, or later in a layer's backward pass."""
        return max(self._head(), (2 if self.recomputes else 1) * max(self._layers, default=0))

    @property
    def _embedding(self) -> torch.Tensor:
        return self.model.get_input_embeddings().weight

    @functools.cached_property
    def _layers(self) -> list[float]:
        return [self._layer(block) for block in blocks(self.model).values()]

    def _layer(self, block: nn.Module) -> float:
        """What one layer keeps for its backward pass."""
        hidden, size, lora = self._embedding.shape[1], self.dtype.itemsize, self.lora_rank > 0
        modules, mixture = dict(block.named_modules()), mixture_in(block)
        token = 2 * 4 * hidden  # the two norms' inputs
        token += 2 * 4 * hidden if size == 4 else 5 * size * hidden  # their outputs, cast anew for each projection
        recurrent = [module for module in modules.values() if is_recurrent(module)]
        for module in recurrent:
            token += 4 * RECURRENT_COPIES * sum(each.out_features for each in module.modules() if _is_linear(each)) // 2
        if not recurrent and (layers := attention_heads(self.model.config)):
            queries, keys = (max(each[at] * each.size for each in layers) for at in (0, 1))
            token += 2 * size * (queries + keys)  # attention's inputs and output
            if self.device.type == "cuda":
                token += size * queries  # that output again, in the order in which the next projection reads it
            if any(name.endswith("q_norm") for name in modules):
                token += (4 if lora else 4 + size) * (queries + keys)
        if mixture is not None:  # autocast does not reach the experts' grouped product
            experts, chosen = expert_counts(self.model.config)
            width = sum(each.numel() for each in mixture.experts.parameters()) // (3 * hidden * max(experts, 1))
            token += (4 if self.autocast else size) * chosen * (2 * hidden + 4 * width)
        linear = {name: each.weight for name, each in modules.items() if isinstance(each, nn.Linear | Conv1D)}
        in_mlp = sum(weight.numel() for name, weight in linear.items() if _is_dense_mlp(name))
        token += (4 if lora or self.split else 2) * size * in_mlp // (3 * hidden)
        return self.tokens * token + self._copied(sum(weight.numel() for weight in linear.values()))

    def _head(self) -> float:
        weights = self._embedding.numel()
        if self.device.type == "cpu":  # oneDNN copies the operands of a product
            return 4 * (3 * CHUNK_LOGITS + (0 if self.lora_rank else 3 * weights)) + self._copied(weights)
        logits = min(GPU_CHUNK_LOGITS, self.tokens * len(self._embedding))
        # A chunk's logits and logprobs, while the last chunk's and their gradient are still there.
        return (4 * 4 + self.dtype.itemsize) * logits + (0 if self.lora_rank else 4 * weights) + self._copied(weights)

    def _copied(self, weights: int) -> int:
        return weights * self.dtype.itemsize if self.autocast and self.dtype != torch.float32 else 0


def _is_linear(module: Any) -> bool:
    return isinstance(module, nn.Linear)


def _is_dense_mlp(name: str) -> bool:
    return any(word in name for word in ("mlp", "feed_forward", "ffn", "shared_expert")) and ".experts." not in name
