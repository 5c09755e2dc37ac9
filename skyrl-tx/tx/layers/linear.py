"""Frozen linear layers, with a low-rank update chosen by token (LoRA, Hu et al. 2021)."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tx.layers.grouped import Groups, grouped_project

# By a layer's name: A [adapters, in, rank] and B [adapters, rank, out]. Experts have an axis after the first.
type Lora = dict[str, tuple[Array, Array]]


class Routing(NamedTuple):
    """Says which adapter each token uses.

    Slot 0 is the base model, and slot s is adapter s - 1. Tokens are sorted by slot.
    """

    slots: Array  # [tokens]
    scales: Array  # [slots]: alpha / rank, and 0 for the base model


class Linear(nnx.Module):
    def __init__(self, name: str, weight: Array, bias: Array | None = None) -> None:
        self.name = name
        self.weight = nnx.Param(
            weight
        )  # [in, out]: XLA's CPU kernels read this as it is, and would repack its transpose
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Array, lora: Lora, routing: Routing) -> Array:
        y = x @ self.weight[...]
        if self.bias is not None:
            y += self.bias[...]
        if self.name not in lora:
            return y
        a, b = (matrix.astype(x.dtype) for matrix in lora[self.name])
        scale = routing.scales[routing.slots, None].astype(x.dtype)
        if len(a) == 1:
            return y + (x @ a[0] * scale) @ b[0]
        groups = Groups.of(routing.slots, jnp.arange(1, len(a) + 1))
        return y + grouped_project(grouped_project(x, a, groups) * scale, b, groups)


class ExpertLinear(nnx.Module):
    def __init__(self, name: str, weight: Array) -> None:
        self.name = name
        self.weight = nnx.Param(weight)  # [experts, in, out]

    def __call__(self, x: Array, lora: Lora, routing: Routing, experts: Array) -> Array:
        """Applies each row's expert and adapter. The rows must be sorted by expert, and then by slot."""
        weight, slots = self.weight[...], len(routing.scales)
        y = grouped_project(x, weight, Groups.of(experts, jnp.arange(len(weight))))
        if self.name not in lora:
            return y
        a, b = (matrix.astype(x.dtype).reshape(-1, *matrix.shape[2:]) for matrix in lora[self.name])
        pairs = jnp.arange(1, slots)[:, None] + jnp.arange(len(weight)) * slots
        groups = Groups.of(experts * slots + routing.slots, pairs.ravel())
        scale = routing.scales[routing.slots, None].astype(x.dtype)
        return y + grouped_project(grouped_project(x, a, groups) * scale, b, groups)
