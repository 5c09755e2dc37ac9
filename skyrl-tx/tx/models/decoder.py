"""The decoder. A layer is the unit of compilation: all layers share one program, and no weight is ever copied."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from tx.layers.attention import KV, Attend, Attention, over_cache, within_rows
from tx.layers.linear import Linear, Lora, Routing
from tx.layers.mlp import MLP, Mixture
from tx.layers.norm import RMSNorm
from tx.models.architecture import Architecture
from tx.models.devices import Devices


class Places(NamedTuple):
    """Each token's position in its sequence, and the slot of the adapter that it uses."""

    positions: Array  # [rows, length] when packed, [tokens] when decoding
    slots: Array  # likewise; never falling, in reading order
    scales: Array  # [slots]


class Layer(nnx.Module):
    def __init__(self, attention_norm: RMSNorm, attention: Attention, mlp_norm: RMSNorm, mlp: MLP | Mixture) -> None:
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp

    def __call__(self, x: Array, lora: Lora, places: Places, attend: Attend) -> tuple[Array, KV]:
        routing = Routing(places.slots.ravel(), places.scales)
        attended, kv = self.attention(self.attention_norm(x), lora, routing, places.positions.ravel(), attend)
        x += attended
        return x + self.mlp(self.mlp_norm(x), lora, routing), kv


class Head(nnx.Module):
    def __init__(self, norm: RMSNorm, unembedding: Linear) -> None:
        self.norm, self.unembedding = norm, unembedding

    def __call__(self, x: Array, lora: Lora, routing: Routing) -> Array:
        return self.unembedding(self.norm(x), lora, routing).astype(jnp.float32)


class Model:
    def __init__(
        self, architecture: Architecture, devices: Devices, embedding: Array, layers: list[Layer], head: Head
    ) -> None:
        self.architecture, self.devices = architecture, devices
        self.embedding, self.layers, self.head = embedding, layers, head

    def embed(self, tokens: Array, *, split: bool = False) -> Array:
        """Looks up the tokens' embeddings, [tokens, hidden]. `split` spreads them over the data-parallel replicas."""
        sharding = self.devices.by_rows if split else self.devices.everywhere
        return jax.device_put(_embed(self.embedding, tokens), sharding)

    def run(self, x: Array, lora: Sequence[Lora], places: Places, *, recompute: bool = False) -> Array:
        """Runs packed rows through every layer. It can be differentiated in `x` and `lora`."""
        for layer, adapters in zip(self.layers, lora, strict=True):
            x = _run(layer, x, adapters, places, self.devices.mesh, recompute)
        return x

    def prefill(self, x: Array, lora: Sequence[Lora], places: Places) -> tuple[Array, list[KV]]:
        held = []
        for layer, adapters in zip(self.layers, lora, strict=True):
            x, kv = _prefill(layer, x, adapters, places)
            held.append(kv)
        return x, held

    def decode(self, x: Array, lora: Sequence[Lora], places: Places, cache: list[KV], rows: Array) -> Array:
        """Runs one decoding step through every layer, writing each token's keys and values into its row of `cache`."""
        for at, (layer, adapters) in enumerate(zip(self.layers, lora, strict=True)):
            x, cache[at] = _decode(layer, x, adapters, places, cache[at], rows)
        return x

    def logits(self, x: Array, lora: Lora, routing: Routing) -> Array:
        return _logits(self.head, x, lora, routing)


@jax.jit
def _embed(embedding: Array, tokens: Array) -> Array:
    """Looks up embeddings. `embedding` is [hidden, vocabulary], so that it can be the unembedding too."""
    return embedding[:, tokens.ravel()].T


@jax.jit
def _prefill(layer: Layer, x: Array, lora: Lora, places: Places) -> tuple[Array, KV]:
    return layer(x, lora, places, functools.partial(within_rows, places.positions))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _run(layer: Layer, x: Array, lora: Lora, places: Places, mesh: Mesh, recompute: bool) -> Array:
    def run(layer: Layer, x: Array, lora: Lora, places: Places) -> Array:
        return _prefill(layer, x, lora, places)[0]

    function = jax.checkpoint(run) if recompute else run
    if mesh.shape["data"] > 1:  # each copy routes its own rows; the compiler still splits along "tensor"
        whole, rows = PartitionSpec(), PartitionSpec("data")
        specs = (whole, rows, whole, Places(rows, rows, whole))  # type: ignore[arg-type]
        function = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=rows, axis_names={"data"}, check_vma=False
        )
    return function(layer, x, lora, places)


@functools.partial(jax.jit, donate_argnums=4)
def _decode(layer: Layer, x: Array, lora: Lora, places: Places, cache: KV, rows: Array) -> tuple[Array, KV]:
    return layer(x, lora, places, functools.partial(over_cache, cache, rows, places.positions))


@jax.jit
def _logits(head: Head, x: Array, lora: Lora, routing: Routing) -> Array:
    return head(x, lora, routing)
