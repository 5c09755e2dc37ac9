"""The decoder. A layer is the unit of compilation: layers of a kind share one program, and no weight is ever copied."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from tx.layers.attention import Attention
from tx.layers.attention_kernels import KV
from tx.layers.gated_delta import GatedDelta, Recurrent
from tx.layers.linear import Linear, Lora, Routing
from tx.layers.mlp import MLP, Mixture
from tx.layers.norm import RMSNorm
from tx.models.architecture import Architecture
from tx.models.devices import Devices

type LayerCache = KV | Recurrent


class Places(NamedTuple):
    """Each token's position in its sequence, and the slot of the adapter that it uses."""

    positions: Array  # [rows, length] when packed, [tokens] when decoding; -1 for the padding after a prompt
    slots: Array  # likewise; never falling, in reading order
    scales: Array  # [slots]


class Layer(nnx.Module):
    def __init__(
        self, mixer_norm: RMSNorm, mixer: Attention | GatedDelta, mlp_norm: RMSNorm, mlp: MLP | Mixture
    ) -> None:
        self.mixer_norm, self.mixer, self.mlp_norm, self.mlp = mixer_norm, mixer, mlp_norm, mlp

    def __call__(
        self, x: Array, lora: Lora, places: Places, cache: Any = None, rows: Array | None = None
    ) -> tuple[Array, LayerCache]:
        routing = Routing(places.slots.ravel(), places.scales)
        mixed, cache = self.mixer(self.mixer_norm(x), lora, routing, places.positions, cache, rows)
        x += mixed
        return x + self.mlp(self.mlp_norm(x), lora, routing), cache


class Head(nnx.Module):
    def __init__(self, norm: RMSNorm, unembedding: Linear) -> None:
        self.norm, self.unembedding = norm, unembedding

    def __call__(self, x: Array, lora: Lora, routing: Routing) -> Array:
        return self.unembedding(self.norm(x), lora, routing).astype(jnp.float32)


@functools.cache
def _builder(structure: Any) -> Any:
    return functools.partial(jax.tree.unflatten, structure)  # one object for a structure, and quick to compare


def _flattened(layer: Layer) -> Any:
    """Returns a function that gives the layer, as a flat pytree. To flatten a module at each call is slow."""
    leaves, structure = jax.tree.flatten(layer)
    return jax.tree_util.Partial(_builder(structure), leaves)


@jax.tree_util.register_pytree_node_class
class Model:
    def __init__(
        self, architecture: Architecture, devices: Devices, embedding: Array, layers: list[Layer], head: Head
    ) -> None:
        self.architecture, self.devices = architecture, devices
        self.embedding, self.layers, self.head = embedding, layers, head
        self._flat = [_flattened(layer) for layer in layers]

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.embedding, self.layers, self.head), (self.architecture, self.devices)

    @classmethod
    def tree_unflatten(cls, facts: Any, weights: Any) -> "Model":
        return cls(*facts, *weights)

    def embed(self, tokens: Array, *, split: bool = False) -> Array:
        """Looks up the tokens' embeddings, [tokens, hidden]. `split` spreads them over the data-parallel replicas."""
        sharding = self.devices.by_rows if split else self.devices.everywhere
        return jax.device_put(_embed(self.embedding, tokens), sharding)

    def run(self, x: Array, lora: Sequence[Lora], places: Places, *, recompute: bool = False) -> Array:
        """Runs packed rows through every layer. It can be differentiated in `x` and `lora`."""
        for layer, adapters in zip(self._flat, lora, strict=True):
            x = _run(layer, x, adapters, places, self.devices.mesh, recompute)
        return x

    def prefill(self, x: Array, lora: Sequence[Lora], places: Places) -> tuple[Array, list[LayerCache]]:
        held = []
        for layer, adapters in zip(self._flat, lora, strict=True):
            x, cache = _prefill(layer, x, adapters, places)
            held.append(cache)
        return x, held

    def decode(self, x: Array, lora: Sequence[Lora], places: Places, cache: list[LayerCache], rows: Array) -> Array:
        """Runs one decoding step through every layer, and moves each token's row of `cache` on, in place."""
        for at, (layer, adapters) in enumerate(zip(self._flat, lora, strict=True)):
            x, cache[at] = _decode(layer, x, adapters, places, cache[at], rows)
        return x

    def logits(self, x: Array, lora: Lora, routing: Routing) -> Array:
        return _logits(self.head, x, lora, routing)


@jax.jit
def _embed(embedding: Array, tokens: Array) -> Array:
    return embedding[tokens.ravel()]


@jax.jit
def _prefill(layer: Any, x: Array, lora: Lora, places: Places) -> tuple[Array, LayerCache]:
    return layer()(x, lora, places)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _run(layer: Any, x: Array, lora: Lora, places: Places, mesh: Mesh, recompute: bool) -> Array:
    def run(layer: Any, x: Array, lora: Lora, places: Places) -> Array:
        return layer()(x, lora, places)[0]

    function = jax.checkpoint(run) if recompute else run
    if mesh.shape["data"] > 1:  # each copy routes its own rows; the compiler still splits along "tensor"
        whole, rows = PartitionSpec(), PartitionSpec("data")
        specs = (whole, rows, whole, Places(rows, rows, whole))  # type: ignore[arg-type]
        function = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=rows, axis_names={"data"}, check_vma=False
        )
    return function(layer, x, lora, places)


@functools.partial(jax.jit, donate_argnums=4)
def _decode(
    layer: Any, x: Array, lora: Lora, places: Places, cache: LayerCache, rows: Array
) -> tuple[Array, LayerCache]:
    return layer()(x, lora, places, cache, rows)


@jax.jit
def _logits(head: Head, x: Array, lora: Lora, routing: Routing) -> Array:
    return head(x, lora, routing)
