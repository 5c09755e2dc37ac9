"""Grouped-query attention with rotary positions: over packed rows, or over a KV cache."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tx.layers.linear import Linear, Lora, Routing
from tx.layers.norm import RMSNorm

QUERY_BLOCK = 512  # longer rows attend a block at a time, so that memory is linear in their length

type KV = tuple[Array, Array]  # each [rows, KV heads, length, head size]
type Attend = Callable[[Array, Array, Array], tuple[Array, KV]]  # takes q, k and v, each [tokens, heads, head size]


class Attention(nnx.Module):
    def __init__(self, projections: list[Linear], norms: list[RMSNorm] | None, frequencies: tuple[float, ...]) -> None:
        self.q, self.k, self.v, self.o = projections
        self.q_norm = norms[0] if norms else None
        self.k_norm = norms[1] if norms else None
        self.frequencies = frequencies

    def __call__(self, x: Array, lora: Lora, routing: Routing, positions: Array, attend: Attend) -> tuple[Array, KV]:
        shape = (len(x), -1, 2 * len(self.frequencies))
        q, k, v = (linear(x, lora, routing).reshape(shape) for linear in (self.q, self.k, self.v))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        angles = positions[:, None, None] * jnp.asarray(self.frequencies, jnp.float32)
        # Without the barrier, XLA computes these again for every head.
        cos, sin = jax.lax.optimization_barrier((jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)))
        out, kv = attend(_rotate(q, cos, sin), _rotate(k, cos, sin), v)
        return self.o(out.reshape(len(x), -1), lora, routing), kv


def within_rows(positions: Array, q: Array, k: Array, v: Array) -> tuple[Array, KV]:
    """Computes causal attention over packed rows, each sequence attending only to itself.

    `positions` is [rows, length], and falls to 0 wherever a sequence begins.
    """
    rows, length = positions.shape
    q, k, v = (each.reshape(rows, length, *each.shape[1:]).swapaxes(1, 2) for each in (q, k, v))

    def block(start: Array | int, size: int) -> Array:
        back = start + jnp.arange(size)[:, None] - jnp.arange(length)
        visible = (back >= 0) & (back <= jax.lax.dynamic_slice_in_dim(positions, start, size, 1)[..., None])
        return _attend(jax.lax.dynamic_slice_in_dim(q, start, size, 2), k, v, visible).swapaxes(1, 2)

    if length <= QUERY_BLOCK:
        return block(0, length), (k, v)
    size = QUERY_BLOCK // 2  # divides every bucket above QUERY_BLOCK
    blocks = jax.lax.map(jax.checkpoint(functools.partial(block, size=size)), jnp.arange(0, length, size))
    return blocks.swapaxes(0, 1), (k, v)


def over_cache(cache: KV, rows: Array, positions: Array, q: Array, k: Array, v: Array) -> tuple[Array, KV]:
    """Adds one new token to each row of the KV cache, and attends over that row. Token t belongs to row `rows[t]`."""
    keys, values = (
        held.at[rows, :, positions].set(new, unique_indices=True) for held, new in zip(cache, (k, v), strict=True)
    )
    tokens = jnp.argsort(rows)
    visible = jnp.arange(keys.shape[2]) <= positions[tokens, None, None]
    return _attend(q[tokens, :, None], keys, values, visible)[rows], (keys, values)


def _attend(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """Computes masked, scaled dot-product attention.

    q is [rows, heads, queries, head size], and `visible` is [rows, queries, keys].
    """
    rows, heads, queries, size = q.shape
    grouped = (q * size**-0.5).reshape(rows, k.shape[1], -1, size)
    scores = jnp.einsum("rhqd,rhkd->rhqk", grouped, k, preferred_element_type=jnp.float32)
    scores = jnp.where(visible[:, None], scores.reshape(rows, heads, queries, -1), -jnp.inf)
    shares = jax.nn.softmax(scores).astype(v.dtype).reshape(*grouped.shape[:3], -1)
    return jnp.einsum("rhqk,rhkd->rhqd", shares, v).reshape(q.shape)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
