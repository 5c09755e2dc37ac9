"""Splitting each layer's heads and MLP among ranks. Korthikanti et al. 2022, "Reducing Activation Recomputation".

Between attention and the MLP, and at the embeddings and the head, those ranks divide the tokens instead. So no rank
repeats another's work, a tied head needs no care, and every gradient is a plain sum over the ranks that hold it.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from skyrl_train.error import ConfigError
from skyrl_train.models.distributed import all_gather, reduce_scatter


@dataclass(frozen=True)
class Split:
    dim: int
    blocks: int = 1  # that lie end to end along it, and are each split

    def cut(self, whole: Tensor, rank: int, size: int) -> Tensor:
        parts = whole.unflatten(self.dim, (self.blocks, size, -1))
        return parts.select(self.dim + 1, rank).flatten(self.dim, self.dim + 1)

    def join(self, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        parts = all_gather(part.unflatten(self.dim, (self.blocks, -1))[None], group)
        return parts.movedim(0, self.dim + 1).flatten(self.dim, self.dim + 2)


_SPLITS = {
    r"\.(q|k|v|gate|up)_proj\.(base_layer\.|lora_B\.default\.)?(weight|bias)$": Split(0),
    r"\.(o|down)_proj\.(base_layer\.|lora_A\.default\.)?weight$": Split(1),
    r"\.experts\.gate_up_proj$": Split(1, blocks=2),
    r"\.experts\.down_proj$": Split(2),
}


@functools.cache
def split_of(name: str) -> Split | None:
    """How tensor parallelism splits a parameter. None if each of the ranks has it whole."""
    return next((split for pattern, split in _SPLITS.items() if re.search(pattern, name)), None)


def check_divisible(config: Any, tensor_size: int, sequence_size: int, prefix: str) -> None:
    """Refuses parallel sizes that do not divide the model.

    `prefix` is that of the settings, such as `trainer.policy`.
    """
    for size in ("num_key_value_heads", "intermediate_size", "moe_intermediate_size"):
        if (value := getattr(config, size, 0)) % tensor_size:
            raise ConfigError(f"{prefix}.tensor_parallel_size ({tensor_size}) must divide the model's {size} ({value})")
    if (heads := config.num_attention_heads // tensor_size) % sequence_size:
        raise ConfigError(
            f"{prefix}.sequence_parallel_size ({sequence_size}) must divide the model's attention heads "
            f"({heads}{' on each tensor-parallel rank' if tensor_size > 1 else ''})"
        )


def exchange_tokens(layer: Any, group: dist.ProcessGroup, dtype: torch.dtype) -> None:
    """Gives the layer's attention and MLP the tokens of all the ranks, and each rank back the sums for its own."""

    def gathered(hidden: Tensor) -> Tensor:
        return all_gather(hidden[0].to(dtype), group)[None]

    def summed(partial: Tensor) -> Tensor:
        return reduce_scatter(partial[0], group)[None]

    def with_its_share_of_the_bias(linear: Any, inputs: Any, output: Tensor) -> Tensor:
        return output - (linear.bias * (1 - 1 / group.size())).to(output.dtype)

    layer.self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"hidden_states": gathered(kwargs["hidden_states"])}), with_kwargs=True
    )
    layer.self_attn.register_forward_hook(lambda _, args, output: (summed(output[0]), *output[1:]))
    layer.mlp.register_forward_pre_hook(lambda _, args: (gathered(args[0]),))
    layer.mlp.register_forward_hook(lambda _, args, output: summed(output))
    for name, module in layer.named_modules():
        if re.search(r"(o|down)_proj(\.base_layer)?$", name) and "bias" in dict(module.named_parameters(recurse=False)):
            module.register_forward_hook(with_its_share_of_the_bias)
