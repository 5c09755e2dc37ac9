"""Works out what a model costs to run, in arithmetic, and how much memory it has taken."""

import resource
import sys
from dataclasses import dataclass
from typing import Any

import torch

from skyrl_train.models.anatomy import attention_heads, blocks, expert_counts, shape_of


@dataclass(frozen=True)
class Cost:
    """Estimates the arithmetic of a model's forward pass.

    It counts the products with weights, at two operations a weight.
    """

    body: int  # weights that each token is multiplied by
    head: int  # and each token that predicts one
    attention: int = 0  # multiplications for each key that a query sees

    @classmethod
    def of(cls, model: Any) -> "Cost":
        experts, chosen = expert_counts(model.config)
        body = 0
        for prefix, block in blocks(model).items():
            for name, weight in block.named_parameters(prefix):
                size = shape_of(weight).numel() if weight.dim() > 1 else 0
                body += size * chosen // experts if experts and ".experts." in name else size
        attention = sum(2 * heads.queries * heads.size for heads in attention_heads(model.config))
        head = model.get_output_embeddings()
        return cls(body, 0 if head is None else head.weight.numel(), attention)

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
