"""RMSNorm (Zhang and Sennrich 2019)."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax


class RMSNorm(nnx.Module):
    def __init__(self, weight: Array, epsilon: float) -> None:
        self.weight, self.epsilon = nnx.Param(weight), epsilon  # in float32

    def __call__(self, x: Array) -> Array:
        exact = x.astype(jnp.float32)
        normed = exact * lax.rsqrt(jnp.mean(exact * exact, -1, keepdims=True) + self.epsilon)
        return (normed * self.weight[...]).astype(x.dtype)
