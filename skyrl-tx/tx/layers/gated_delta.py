"""Linear attention by the gated delta rule (Gated DeltaNet, Yang et al. 2025), as Qwen3.5 has it.

Each head keeps a matrix S. A token decays it, corrects it toward its own key and value, and reads it with its query:
S ← exp(g) S;  S ← S + k ⊗ β (v − Sᵀ k);  output Sᵀ q.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from tx.layers.linear import Linear, Lora, Routing, lora_update
from tx.layers.norm import RMSNorm
from tx.layers.products import project

CHUNK = 64  # tokens that are computed together
QKV = "linear_attn.in_proj_qkv"


class Recurrent(NamedTuple):
    """All that some sequences' later tokens need of them."""

    state: Array  # [rows, value heads, key size, value size], in float32
    windows: list[Array]  # for q, k and v, the convolution's last inputs: [rows, taps - 1, features]


class Convolved(nnx.Module):
    """The weights of q, k or v: a projection, and then a short causal convolution of each feature."""

    def __init__(self, weight: Array, taps: Array) -> None:
        self.weight, self.taps = nnx.Param(weight), nnx.Param(taps)  # [features, hidden] and [taps, features]

    def within_rows(self, x: Array, positions: Array) -> tuple[Array, Array]:
        """Convolves packed rows, and returns also the inputs before the end of each row's last sequence."""
        taps, (rows, length) = self.taps[...], positions.shape
        padded = jnp.pad(x.reshape(rows, length, -1), ((0, 0), (len(taps) - 1, 0), (0, 0)))
        back = range(len(taps) - 1, -1, -1)
        terms = [
            jnp.where(positions[..., None] >= far, padded[:, at : at + length], 0) * taps[at]
            for at, far in enumerate(back)
        ]
        index = (positions >= 0).sum(1)[:, None] + jnp.arange(len(taps) - 1)
        return sum(terms[1:], terms[0]), jnp.take_along_axis(padded, index[..., None], 1)

    def after(self, x: Array, window: Array) -> tuple[Array, Array]:
        window = jnp.concatenate([window, x[:, None]], 1)
        return (window * self.taps[...]).sum(1), window[:, 1:]


class GatedDelta(nnx.Module):
    def __init__(
        self, qkv: list[Convolved], linears: list[Linear], rates: Array, biases: Array, norm: RMSNorm, key_size: int
    ) -> None:
        self.q, self.k, self.v = qkv
        self.gate, self.strength, self.step, self.out = linears
        self.rates, self.biases = nnx.Param(rates), nnx.Param(biases)  # of each value head's decay, in float32
        self.norm, self.key_size = norm, key_size

    def __call__(
        self, x: Array, lora: Lora, routing: Routing, positions: Array, cache: Recurrent | None, rows: Array | None
    ) -> tuple[Array, Recurrent]:
        """Runs packed rows or, given a cache, takes token t as the next of its row `rows[t]`."""
        parts = (self.q, self.k, self.v)
        inputs = [project(x, part.weight[...]) for part in parts]
        if QKV in lora:  # the three share one adapter, as they share one weight in the checkpoint
            edges = list(itertools.accumulate(each.shape[1] for each in inputs[:2]))
            inputs = list(map(jnp.add, inputs, jnp.split(lora_update(x, lora[QKV], routing), edges, 1)))
        beta = jax.nn.sigmoid(self.strength(x, lora, routing).astype(jnp.float32))
        g = -self.rates[...] * jax.nn.softplus(self.step(x, lora, routing).astype(jnp.float32) + self.biases[...])
        if cache is None or rows is None:
            mixed = [part.within_rows(each, positions) for part, each in zip(parts, inputs, strict=True)]
            g, beta = (each.reshape(*positions.shape, -1) for each in (g, beta))
            out, state = _chunked(*self._heads([each for each, _ in mixed]), g, beta, positions)
        else:
            tokens = jnp.argsort(rows)
            steps = zip(parts, inputs, cache.windows, strict=True)
            mixed = [part.after(each[tokens], window) for part, each, window in steps]
            out, state = _one_token(*self._heads([each for each, _ in mixed]), g[tokens], beta[tokens], cache.state)
            out = out[rows]
        out = self.norm(out.reshape(len(x), *out.shape[-2:])).reshape(len(x), -1)
        out = (out * jax.nn.silu(self.gate(x, lora, routing).astype(jnp.float32))).astype(x.dtype)
        return self.out(out, lora, routing), Recurrent(state, [window for _, window in mixed])

    def _heads(self, mixed: list[Array]) -> tuple[Array, Array, Array]:
        """Splits q, k and v into one head for each value head, in float32. Queries and keys have unit length."""
        q, k, v = (jax.nn.silu(each).astype(jnp.float32) for each in mixed)
        heads = len(self.rates[...])

        def unit(x: Array) -> Array:
            x = x.reshape(*x.shape[:-1], -1, self.key_size)
            return jnp.repeat(x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6), heads // x.shape[-2], -2)

        return unit(q) * self.key_size**-0.5, unit(k), v.reshape(*v.shape[:-1], heads, -1)


def _one_token(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array) -> tuple[Array, Array]:
    state *= jnp.exp(g)[..., None, None]
    correction = (v - (state * k[..., None]).sum(-2)) * beta[..., None]
    state += k[..., None] * correction[..., None, :]
    return (state * q[..., None]).sum(-2), state


def _chunked(q: Array, k: Array, v: Array, g: Array, beta: Array, positions: Array) -> tuple[Array, Array]:
    """Applies the rule to packed rows, a chunk at a time. Returns the outputs, and the state at each row's end.

    The inputs are [rows, length, heads, ...]. The state is cleared at position 0, and passes over position -1.
    """
    rows, length = positions.shape
    size = CHUNK if length % CHUNK == 0 else CHUNK // 4  # divides every bucket
    g, beta = (jnp.where(positions[..., None] >= 0, each, 0)[..., None] for each in (g, beta))
    positions = jnp.where(positions >= 0, positions, length)[..., None, None]
    q, k, v, g, beta, positions = (
        each.reshape(rows, -1, size, *each.shape[2:]).transpose(1, 0, 3, 2, 4) for each in (q, k, v, g, beta, positions)
    )  # [chunks, rows, heads, size, features]
    index, total = jnp.arange(size)[:, None], jnp.cumsum(g, -2)
    back = index - index.T
    decay = jnp.exp(jnp.where((back >= 0) & (back <= positions), total - total.mT, -jnp.inf))  # from token j to i
    carried = jnp.where(positions > index, jnp.exp(total), 0)  # from the state before the chunk to token i
    # A token's correction depends on those before it in the chunk, which is a triangular system.
    system, sides = beta * (k @ k.mT) * decay, beta * jnp.concatenate([v, k * carried], -1)
    solved = lax.linalg.triangular_solve(system, sides, left_side=True, lower=True, unit_diagonal=True)

    def step(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        solved, queries, scores, keys, kept = chunk
        corrections = solved[..., : v.shape[-1]] - solved[..., v.shape[-1] :] @ state
        return state * kept + keys.mT @ corrections, queries @ state + scores @ corrections

    chunks = (solved, q * carried, q @ k.mT * decay, k * decay[..., -1:, :].mT, carried[..., -1:, :])
    state, out = lax.scan(step, jnp.zeros((*k.shape[1:3], k.shape[-1], v.shape[-1]), jnp.float32), chunks)
    return out.transpose(1, 0, 3, 2, 4), state
