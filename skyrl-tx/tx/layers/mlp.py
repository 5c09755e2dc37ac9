"""The gated MLP, and a mixture of them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tx.layers.linear import ExpertLinear, Linear, Lora, Routing
from tx.layers.products import project


class MLP(nnx.Module):
    def __init__(self, gate: Linear, up: Linear, down: Linear) -> None:
        self.gate, self.up, self.down = gate, up, down

    def __call__(self, x: Array, lora: Lora, routing: Routing) -> Array:
        return self.down(jax.nn.silu(self.gate(x, lora, routing)) * self.up(x, lora, routing), lora, routing)


class SharedExpert(nnx.Module):
    """An MLP that every token passes through, beside its experts, behind a gate that takes no adapter."""

    def __init__(self, gate: Array, mlp: MLP) -> None:
        self.gate, self.mlp = nnx.Param(gate), mlp

    def __call__(self, x: Array, lora: Lora, routing: Routing) -> Array:
        return jax.nn.sigmoid(project(x, self.gate[...])) * self.mlp(x, lora, routing)


class Mixture(nnx.Module):
    """A mixture-of-experts MLP with top-k routing. No token is dropped. The router takes no adapter."""

    def __init__(
        self, router: Array, experts: list[ExpertLinear], shared: SharedExpert | None, chosen: int, normalize: bool
    ) -> None:
        self.router, self.shared = nnx.Param(router), shared
        self.gate, self.up, self.down = experts
        self.chosen, self.normalize = chosen, normalize

    def __call__(self, x: Array, lora: Lora, routing: Routing) -> Array:
        shares, experts = jax.lax.top_k(jax.nn.softmax(project(x, self.router[...]).astype(jnp.float32)), self.chosen)
        if self.normalize:
            shares /= shares.sum(-1, keepdims=True)
        order = jnp.argsort(experts.ravel(), stable=True)  # stable, so each expert's tokens stay sorted by slot
        tokens = order // self.chosen
        route = (lora, Routing(routing.slots[tokens], routing.scales), experts.ravel()[order])
        rows = x[tokens]
        out = self.down(jax.nn.silu(self.gate(rows, *route)) * self.up(rows, *route), *route)
        out = out[jnp.argsort(order)].reshape(len(x), self.chosen, -1)
        out = (out * shares[..., None].astype(x.dtype)).sum(1)
        return out if self.shared is None else out + self.shared(x, lora, routing)
