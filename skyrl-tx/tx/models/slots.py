"""The adapters of one batch, side by side on the devices."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tx.buckets import pad, power_of_two
from tx.layers.linear import Lora
from tx.models.adapter import HEAD, Adapter, layers_with
from tx.models.decoder import Model

type Pairs = list[tuple[Array, Array]]  # a target's A and B in each of its layers, as the only adapter

# An adapter never changes, so it is sent to the devices once, and stays there for as long as it lives.
_placed: weakref.WeakKeyDictionary[Adapter, dict[Any, Pairs]] = weakref.WeakKeyDictionary()


class Slots:
    """Stacks a batch's adapters on the devices, so that each token can select its own by slot.

    Adapter i is in slot i + 1. Ranks are padded with zeros, which add nothing.
    """

    def __init__(self, model: Model, adapters: Sequence[Adapter], *, layers: bool = True, head: bool = True) -> None:
        self.adapters, self._model = list(adapters), model
        count = power_of_two(len(adapters))
        self.scales = np.zeros(1 + count, np.float32)
        self.scales[1 : 1 + len(adapters)] = [adapter.scale for adapter in adapters]
        by_layer: list[list[Lora]] = [[{} for _ in range(count)] for _ in range(len(model.layers) + 1)]
        for target in {name[:-2] for adapter in adapters for name in adapter.tensors}:
            if head if target == HEAD else layers:
                for slot, pairs in enumerate(self._pairs(target, count)):
                    for layer, pair in zip(layers_with(model.architecture, target), pairs, strict=True):
                        by_layer[layer][slot][target] = pair
        *self.layers, self.head = (_join(each) if count > 1 and each[0] else each[0] for each in by_layer)

    def slot_of(self, adapter: Adapter | None) -> int:
        return 0 if adapter is None else 1 + self.adapters.index(adapter)

    def gradient_of(self, adapter: Adapter, gradients: Sequence[Lora]) -> dict[str, Array]:
        """Extracts one adapter's gradient, in its own layout, from the gradients of `layers` or of `head` alone."""
        own = [
            {target: pair for target, pair in each.items() if f"{target}.a" in adapter.tensors} for each in gradients
        ]
        return _stack(own, np.int32(self.slot_of(adapter) - 1), adapter.config.rank) if any(own) else {}

    def _pairs(self, target: str, count: int) -> list[Pairs]:
        """Returns each slot's A and B matrices for `target`.

        They are zeros where the slot is unused, or its adapter does not train the target.
        """
        rank = power_of_two(max(adapter.config.rank for adapter in self.adapters), 8)
        found = {
            at: self._place(each, target, rank)
            for at, each in enumerate(self.adapters)
            if f"{target}.a" in each.tensors
        }
        like = next(iter(found.values()))
        zeros = [jax.tree.map(jnp.zeros_like, like[0])] * len(like) if len(found) < count else []
        return [found.get(at, zeros) for at in range(count)]

    def _place(self, adapter: Adapter, target: str, rank: int) -> Pairs:
        held, sharding = _placed.setdefault(adapter, {}), self._model.devices.everywhere
        if (key := (target, rank, sharding)) not in held:
            a, b = adapter.tensors[f"{target}.a"], adapter.tensors[f"{target}.b"]
            a, b = pad(a, (*a.shape[:-1], rank)), pad(b, (*b.shape[:-2], rank))
            a, b = (np.ascontiguousarray(each.mT)[..., None, :, :] for each in (a, b))
            held[key] = jax.device_put([*zip(a, b, strict=True)], sharding)
        return held[key]


@jax.jit
def _join(adapters: list[Lora]) -> Lora:
    return jax.tree.map(lambda *each: jnp.concatenate(each, -3), *adapters)


@functools.partial(jax.jit, static_argnums=2)
def _stack(layers: list[Lora], index: Array, rank: int) -> dict[str, Array]:
    tensors = {}
    for target in {target for layer in layers for target in layer}:
        pairs = [layer[target] for layer in layers if target in layer]
        tensors[f"{target}.a"] = jnp.stack([a[..., index, :rank, :] for a, _ in pairs]).mT
        tensors[f"{target}.b"] = jnp.stack([b[..., index, :, :rank] for _, b in pairs]).mT
    return tensors
