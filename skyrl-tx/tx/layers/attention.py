"""Grouped-query attention with rotary positions: over packed rows, or over a KV cache."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tx.layers.attention_kernels import KV, Kernel
from tx.layers.linear import Linear, Lora, Routing
from tx.layers.norm import RMSNorm


class Attention(nnx.Module):
    """Attention with optional norms on queries and keys.

    If `gated`, the query's projection also gives each head a gate on its output (Qiu et al. 2025).
    """

    def __init__(
        self,
        projections: list[Linear],
        norms: list[RMSNorm],
        frequencies: tuple[float, ...],
        head_size: int,
        kernel: Kernel,
        *,
        gated: bool,
    ) -> None:
        self.q, self.k, self.v, self.o = projections
        self.q_norm = norms[0] if norms else None
        self.k_norm = norms[1] if norms else None
        self.frequencies, self.head_size, self.kernel, self.gated = frequencies, head_size, kernel, gated

    def __call__(
        self, x: Array, lora: Lora, routing: Routing, positions: Array, cache: KV | None, rows: Array | None
    ) -> tuple[Array, KV]:
        """Attends within packed rows or, given a cache, adds token t to its row `rows[t]` and attends over that."""
        q = self.q(x, lora, routing).reshape(len(x), -1, (1 + self.gated) * self.head_size)
        q, gate = q[..., : self.head_size], q[..., self.head_size :]
        k, v = (linear(x, lora, routing).reshape(len(x), -1, self.head_size) for linear in (self.k, self.v))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        positions = jnp.maximum(positions, 0)
        angles = positions.reshape(-1, 1, 1) * jnp.asarray(self.frequencies, jnp.float32)
        # Without the barrier, XLA computes these again for every head.
        cos, sin = jax.lax.optimization_barrier((jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)))
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        if cache is None or rows is None:
            out, cache = self.kernel.within_rows(positions, q, k, v)
        else:
            out, cache = self.kernel.over_cache(cache, rows, positions, q, k, v)
        out = out * jax.nn.sigmoid(gate) if self.gated else out
        return self.o(out.reshape(len(x), -1), lora, routing), cache


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    """Rotates as many of each head's leading features as there are angles for."""
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)
