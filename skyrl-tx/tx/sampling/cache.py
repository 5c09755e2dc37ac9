"""The cache of keys, values and recurrent states: a row for each sample, allocated ahead and written in place."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tx.layers.attention_kernels import KV
from tx.models.decoder import LayerCache


class Cache:
    def __init__(self, like: list[LayerCache], rows: int, length: int) -> None:
        self.layers = like
        self.resize([], rows, length)

    def write(self, row: int, prompt: list[LayerCache]) -> None:
        """Copies a prompt's cache into a row. It clears the rest: a NaN left there would outlast any mask."""
        for at, layer in enumerate(prompt):
            self.layers[at] = _write(self.layers[at], np.int32(row), layer)

    def resize(self, kept: Sequence[int], rows: int, length: int) -> None:
        """Reallocates the cache, with the rows `kept` as the first ones. If memory runs out, the cache is unchanged."""
        sources = np.array([*kept, *[0] * (rows - len(kept))], np.int32)
        self.layers = jax.block_until_ready([_resize(layer, sources, length) for layer in self.layers])
        self.rows, self.length = rows, length


def _fit(cache: LayerCache, length: int) -> LayerCache:
    if not isinstance(cache, KV):  # a recurrent state has no length
        return cache
    more = [(0, length - size if axis == cache.length_axis else 0, 0) for axis, size in enumerate(cache.keys.shape)]
    return jax.tree.map(lambda held: jax.lax.pad(held, jnp.zeros((), held.dtype), more), cache)


@functools.partial(jax.jit, donate_argnums=0)
def _write(cache: LayerCache, row: Array, prompt: LayerCache) -> LayerCache:
    prompt = _fit(prompt, cache.keys.shape[cache.length_axis]) if isinstance(cache, KV) else prompt
    return jax.tree.map(lambda held, new: jax.lax.dynamic_update_slice_in_dim(held, new, row, 0), cache, prompt)


@functools.partial(jax.jit, static_argnums=2)
def _resize(cache: LayerCache, sources: Array, length: int) -> LayerCache:
    return _fit(jax.tree.map(lambda held: held[sources], cache), length)
