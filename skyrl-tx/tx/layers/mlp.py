"""The gated MLP, and a mixture of them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tx.layers.linear import ExpertLinear, Linear, Lora, Routing


class MLP(nnx.Module):
    def __init__(self, gate: Linear, up: Linear, down: Linear) -> None:
        self.gate, self.up, self.down = gate, up, down

    def __call__(self, x: Array, lora: Lora, routing: Routing) -> Array:
        return self.down(jax.nn.silu(self.gate(x, lora, routing)) * self.up(x, lora, routing), lora, routing)


class Mixture(nnx.Module):
    """A mixture-of-experts MLP with top-k routing. No token is dropped. The router takes no adapter."""

    def __init__(
        self, router: Array, gate: ExpertLinear, up: ExpertLinear, down: ExpertLinear, chosen: int, normalize: bool
    ) -> None:
        self.router, self.gate, self.up, self.down = nnx.Param(router), gate, up, down
        self.chosen, self.normalize = chosen, normalize

    def __call__(self, x: Array, lora: Lora, routing: Routing) -> Array:
        shares, experts = jax.lax.top_k(jax.nn.softmax((x @ self.router[...]).astype(jnp.float32)), self.chosen)
        if self.normalize:
            shares /= shares.sum(-1, keepdims=True)
        order = jnp.argsort(experts.ravel(), stable=True)  # stable, so each expert's tokens stay sorted by slot
        tokens = order // self.chosen
        route = (lora, Routing(routing.slots[tokens], routing.scales), experts.ravel()[order])
        rows = x[tokens]
        out = self.down(jax.nn.silu(self.gate(rows, *route)) * self.up(rows, *route), *route)
        out = out[jnp.argsort(order)].reshape(len(x), self.chosen, -1)
        return (out * shares[..., None].astype(x.dtype)).sum(1)
