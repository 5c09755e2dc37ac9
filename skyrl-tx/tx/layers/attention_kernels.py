"""Scaled dot-product attention, plain or fused, and the check that chooses between them."""

import functools
import logging
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

logger = logging.getLogger(__name__)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KV:
    """Some sequences' keys and values: [rows, KV heads, length, head size], or with the length before the heads."""

    keys: Array
    values: Array
    length_axis: int = field(metadata={"static": True})


@dataclass(frozen=True)
class Kernel:
    """A way to compute attention. q, k and v are each [tokens, heads, head size], and so is the output."""

    fused: Literal["cudnn", "xla"] | None = None  # an implementation of `jax.nn.dot_product_attention`
    block: int = 512  # longer rows attend half so many queries at a time, so that memory is linear in their length

    @property
    def _length_axis(self) -> int:
        return 1 if self.fused else 2

    def within_rows(self, positions: Array, q: Array, k: Array, v: Array) -> tuple[Array, KV]:
        """Computes causal attention over packed rows, each sequence attending only to itself.

        `positions` is [rows, length], and falls to 0 wherever a sequence begins.
        """
        (rows, length), axis = positions.shape, self._length_axis
        queries, k, v = (each.reshape(rows, length, *each.shape[1:]).swapaxes(1, axis) for each in (q, k, v))

        def block(start: Array | int, size: int) -> Array:
            back = start + jnp.arange(size)[:, None] - jnp.arange(length)
            visible = (back >= 0) & (back <= jax.lax.dynamic_slice_in_dim(positions, start, size, 1)[..., None])
            some = jax.lax.dynamic_slice_in_dim(queries, start, size, axis)
            if self.fused:  # with whole rows, the kernel skips the half that is not causal
                return self._fused(some, k, v, mask=visible[:, None], is_causal=size == length)
            return _plain(some, k, v, visible).swapaxes(1, 2)

        if length <= self.block:
            return block(0, length).reshape(q.shape), KV(k, v, axis)
        size = self.block // 2  # divides every bucket above the block
        blocks = jax.lax.map(jax.checkpoint(functools.partial(block, size=size)), jnp.arange(0, length, size))
        return blocks.swapaxes(0, 1).reshape(q.shape), KV(k, v, axis)

    def over_cache(self, cache: KV, rows: Array, positions: Array, q: Array, k: Array, v: Array) -> tuple[Array, KV]:
        """Adds one new token to each row of the cache, and attends over that row. Token t belongs to row `rows[t]`."""
        cells: Any = (rows, positions) if self.fused else (rows, slice(None), positions)
        keys = cache.keys.at[cells].set(k, unique_indices=True)
        values = cache.values.at[cells].set(v, unique_indices=True)
        tokens = jnp.zeros_like(rows).at[rows].set(jnp.arange(len(rows)), unique_indices=True)
        if self.fused:
            out = self._fused(q[tokens, None], keys, values, key_value_seq_lengths=positions[tokens] + 1)
        else:
            out = _plain(q[tokens, :, None], keys, values, jnp.arange(keys.shape[2]) <= positions[tokens, None, None])
        return out[rows].reshape(q.shape), replace(cache, keys=keys, values=values)

    def _fused(self, q: Array, k: Array, v: Array, **masking: Any) -> Array:
        return jax.nn.dot_product_attention(q, k, v, implementation=self.fused, **masking)


PLAIN = Kernel()
CUDNN = Kernel("cudnn", block=8192)


def checked(kernel: Kernel, heads: int, kv_heads: int, size: int, dtype: Any, sharding: Any = None) -> Kernel:
    """Returns `kernel` if it gives the plain path's outputs and gradients at these sizes, and else the plain one."""
    random = np.random.default_rng(0)
    inputs = [random.normal(size=(256, count, size)).astype(dtype) for count in (heads, kv_heads, kv_heads, heads)]
    inputs = jax.device_put(inputs, sharding)
    try:
        ours = [_probe(each, *inputs) for each in (kernel, replace(kernel, block=64))]
        theirs = _probe(PLAIN, *(each.astype(jnp.float32) for each in inputs))
        gaps = [
            jnp.abs(one - other).max() / jnp.abs(other).max()
            for each in ours
            for one, other in zip(each, theirs, strict=True)
        ]
        gap = float(np.max(gaps))
    except Exception as error:  # cuDNN and XLA raise many kinds, for a size or a card that they lack
        problem = f"cannot run: {str(error).strip().partition('\n')[0]}"
    else:
        if gap < (1e-4 if dtype == jnp.float32 else 0.04):
            return kernel
        problem = f"differs from the plain path by {gap:.2g} of the largest value"
    logger.warning("attention is not fused, and so is slower, since the %s kernel %s", kernel.fused, problem)
    return PLAIN


@functools.partial(jax.jit, static_argnums=0)
def _probe(kernel: Kernel, q: Array, k: Array, v: Array, cotangent: Array) -> list[Array]:
    """Runs two packed rows forward and backward, and then a decoding step on their keys and values."""
    positions = jnp.concatenate([jnp.arange(length) for length in (37, 91, 128)]).reshape(2, 128)
    out, pull_back, cache = jax.vjp(functools.partial(kernel.within_rows, positions), q, k, v, has_aux=True)
    decoded = kernel.over_cache(cache, jnp.array([1, 0]), jnp.array([100, 5]), q[:2], k[:2], v[:2])[0]
    return [out, *pull_back(cotangent), decoded]


def _plain(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """q is [rows, heads, queries, head size], and `visible` is [rows, queries, keys]."""
    rows, heads, queries, size = q.shape
    grouped = (q * size**-0.5).reshape(rows, k.shape[1], -1, size)
    scores = jnp.einsum("rhqd,rhkd->rhqk", grouped, k, preferred_element_type=jnp.float32)
    scores = jnp.where(visible[:, None], scores.reshape(rows, heads, queries, -1), -jnp.inf)
    shares = jax.nn.softmax(scores).astype(v.dtype).reshape(*grouped.shape[:3], -1)
    return jnp.einsum("rhqk,rhkd->rhqd", shares, v).reshape(q.shape)
