"""The KV cache: a row for each sample, allocated ahead and written in place."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tx.layers.attention import KV


class Cache:
    def __init__(self, like: list[KV], rows: int, length: int) -> None:
        self.rows, self.length = rows, length
        shape = (rows, like[0][0].shape[1], length, like[0][0].shape[3])
        self.layers: list[KV] = [
            (jnp.zeros(shape, k.dtype, device=k.sharding), jnp.zeros(shape, v.dtype, device=v.sharding))
            for k, v in like
        ]

    def write(self, row: int, prompt: list[KV]) -> None:
        """Copies a prompt's keys and values into a row. It clears the rest: a NaN left there would outlast any mask."""
        for at, kv in enumerate(prompt):
            self.layers[at] = _write(self.layers[at], np.int32(row), kv)

    def resize(self, kept: Sequence[int], rows: int, length: int) -> None:
        """Reallocates the cache, with the rows `kept` as the first ones. If memory runs out, the cache is unchanged."""
        sources = np.array([*kept, *[0] * (rows - len(kept))], np.int32)
        self.layers = jax.block_until_ready([_resize(kv, sources, length) for kv in self.layers])
        self.rows, self.length = rows, length


def _fit(x: Array, length: int) -> Array:
    return jnp.pad(x[:, :, :length], ((0, 0), (0, 0), (0, max(0, length - x.shape[2])), (0, 0)))


@functools.partial(jax.jit, donate_argnums=0)
def _write(cache: KV, row: Array, prompt: KV) -> KV:
    return jax.tree.map(
        lambda held, new: jax.lax.dynamic_update_slice_in_dim(held, _fit(new, held.shape[2]), row, 0), cache, prompt
    )


@functools.partial(jax.jit, static_argnums=2)
def _resize(cache: KV, sources: Array, length: int) -> KV:
    return jax.tree.map(lambda held: _fit(held[sources], length), cache)
