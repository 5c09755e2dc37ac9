"""Frozen linear layers, with a low-rank update chosen by token (LoRA, Hu et al. 2021)."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tx.layers.products import group_sizes, grouped_project, project

# By a layer's name: A [adapters, rank, in] and B [adapters, out, rank]. Experts have an axis before the first.
type Lora = dict[str, tuple[Array, Array]]


class Routing(NamedTuple):
    """Says which adapter each token uses.

    Slot 0 is the base model, and slot s is adapter s - 1. Tokens are sorted by slot.
    """

    slots: Array  # [tokens]
    scales: Array  # [slots]: alpha / rank, and 0 for the base model


def lora_update(x: Array, pair: tuple[Array, Array], routing: Routing, experts: Array | int = 0) -> Array:
    """Returns what each token's adapter adds to a layer's output."""
    a, b = (matrix.astype(x.dtype).reshape(-1, *matrix.shape[-2:]) for matrix in pair)
    scale = routing.scales[routing.slots, None].astype(x.dtype)
    if len(a) == 1:
        return project(project(x, a[0]) * scale, b[0])
    # The base model's tokens go through the first adapter, at a scale of 0.
    sizes = group_sizes(experts * pair[0].shape[-3] + jnp.maximum(routing.slots - 1, 0), len(a))
    return grouped_project(grouped_project(x, a, sizes) * scale, b, sizes)


class Linear(nnx.Module):
    def __init__(self, name: str, weight: Array, bias: Array | None = None) -> None:
        self.name, self.weight = name, nnx.Param(weight)  # [out, in]
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Array, lora: Lora, routing: Routing) -> Array:
        y = project(x, self.weight[...])
        if self.bias is not None:
            y += self.bias[...]
        return y + lora_update(x, lora[self.name], routing) if self.name in lora else y


class ExpertLinear(nnx.Module):
    def __init__(self, name: str, weight: Array) -> None:
        self.name, self.weight = name, nnx.Param(weight)  # [experts, out, in]

    def __call__(self, x: Array, lora: Lora, routing: Routing, experts: Array) -> Array:
        """Applies each row's expert and adapter. The rows must be sorted by expert, and then by slot."""
        weight = self.weight[...]
        y = grouped_project(x, weight, group_sizes(experts, len(weight)))
        return y + lora_update(x, lora[self.name], routing, experts) if self.name in lora else y
