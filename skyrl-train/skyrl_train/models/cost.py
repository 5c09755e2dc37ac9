"""What a model costs to run."""

import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Cost:
    """Counts the products with weights, at two operations a weight."""

    body: int  # weights that each token is multiplied by
    head: int  # and each token that predicts one
    attention: int = 0  # multiplications for each key that a query sees

    @classmethod
    def of(cls, model: Any, shape: Callable[[str, Tensor], torch.Size] = lambda name, weight: weight.shape) -> "Cost":
        """`shape` is that of the whole weight, if the model holds a part."""
        shapes = {name: shape(name, weight) for name, weight in model.model.layers.named_parameters("model.layers")}

        def used(name: str, size: torch.Size) -> int:
            return size[1:].numel() * model.config.num_experts_per_tok if ".experts." in name else size.numel()

        body = sum(used(name, size) for name, size in shapes.items() if len(size) > 1)
        attention = sum(2 * layer.self_attn.q_proj.out_features for layer in model.model.layers)
        return cls(body, model.lm_head.weight.numel(), attention)

    def forward(self, tokens: int, predictions: int, pairs: int = 0) -> int:
        """Without `pairs` of a query and a key, attention's own products are left out."""
        return 2 * (self.body * tokens + self.head * predictions + self.attention * pairs)


def peak_memory_gb(device: torch.device) -> float:
    """Of the process so far: on the GPU if it trains on one."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
