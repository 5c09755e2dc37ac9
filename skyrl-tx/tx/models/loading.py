"""Loads Hugging Face safetensors onto the device mesh as a model, a tensor at a time."""

import json

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from tx.error import TxError
from tx.layers.attention import Attention
from tx.layers.gated_delta import QKV, Convolved, GatedDelta
from tx.layers.linear import ExpertLinear, Linear
from tx.layers.mlp import MLP, Mixture, SharedExpert
from tx.layers.norm import RMSNorm
from tx.models.adapter import HEAD
from tx.models.architecture import Architecture
from tx.models.decoder import Head, Layer, Model
from tx.models.devices import Devices
from tx.settings import ComputeSettings

# The axis that is split. Widening layers split their outputs and narrowing ones their inputs, so a pair needs one sum.
_OUT, _IN = -2, -1
_MLP = (("gate_proj", _OUT), ("up_proj", _OUT), ("down_proj", _IN))
_ATTENTION = (("q_proj", _OUT), ("k_proj", _OUT), ("v_proj", _OUT), ("o_proj", _IN))
_DELTA = (("in_proj_z", _OUT), ("in_proj_b", _OUT), ("in_proj_a", _OUT), ("out_proj", _IN))


def load_model(architecture: Architecture, settings: ComputeSettings) -> Model:
    devices = Devices(settings)
    for kind, heads in (("KV", architecture.kv_heads), ("linear attention key", architecture.delta_key_heads)):
        if settings.shard_attention_heads and heads % devices.shards:
            raise TxError(
                f"the model's {heads} {kind} heads do not divide over {devices.shards} devices; "
                "change the tensor parallel size, or pass --no-shard-attention-heads"
            )
    try:
        weights = _Weights(architecture, devices, settings.shard_attention_heads)
        embedding = weights.place("model.embed_tokens.weight", _OUT)
        unembedding = embedding if architecture.tied else weights.place("lm_head.weight", _OUT)
        layers = [weights.layer(at) for at in range(len(architecture.sparse))]
        head = Head(weights.norm("model.norm"), Linear(HEAD, unembedding))
    except (OSError, SafetensorError) as error:
        raise TxError(f"cannot read the weights in {architecture.folder}: {error}") from error
    return Model(architecture, devices, embedding, layers, head)


class _Weights:
    def __init__(self, architecture: Architecture, devices: Devices, shard_heads: bool) -> None:
        self._architecture, self._devices, self._shard_heads = architecture, devices, shard_heads
        self._kernel = devices.attention_kernel(architecture, shard_heads)
        index = architecture.folder / "model.safetensors.index.json"
        if index.exists():
            files: dict[str, str] = json.loads(index.read_text())["weight_map"]
        else:
            with safe_open(architecture.folder / "model.safetensors", "numpy") as file:
                files = dict.fromkeys(file.keys(), "model.safetensors")
        # A multimodal checkpoint has the text model's tensors under a longer prefix. Its others are never read.
        self._stored = {name.replace("model.language_model.", "model."): (file, name) for name, file in files.items()}

    def layer(self, at: int) -> Layer:
        model, prefix = self._architecture, f"model.layers.{at}."
        mixer = self._delta(prefix) if model.recurrent[at] else self._attention(prefix)
        mlp = self._mixture(prefix) if model.sparse[at] else self._mlp(prefix, "mlp")
        return Layer(self.norm(f"{prefix}input_layernorm"), mixer, self.norm(f"{prefix}post_attention_layernorm"), mlp)

    def norm(self, name: str) -> RMSNorm:
        weight = self._read(f"{name}.weight").astype(np.float32)
        centered = self._architecture.centered_norms and not name.endswith("linear_attn.norm")
        return RMSNorm(self._devices.place(1 + weight if centered else weight, exact=True), self._architecture.epsilon)

    def place(self, name: str, split: int | None = None) -> jax.Array:
        return self._devices.place(self._read(name), split)

    def _attention(self, prefix: str) -> Attention:
        model, norms = self._architecture, [f"{prefix}self_attn.{name}_norm" for name in "qk"]
        return Attention(
            [self._linear(prefix, f"self_attn.{name}", self._by_head(axis)) for name, axis in _ATTENTION],
            [self.norm(name) for name in norms if model.qk_norms],
            model.frequencies,
            model.head_size,
            self._kernel,
            gated=model.gated_attention,
        )

    def _delta(self, prefix: str) -> GatedDelta:
        model, place, inner = self._architecture, self._devices.place, f"{prefix}linear_attn."
        edges = [model.delta_keys, 2 * model.delta_keys]  # q, k and v are held apart, so that each splits by head
        weights = np.split(self._read(f"{prefix}{QKV}.weight"), edges)
        taps = np.split(self._read(f"{inner}conv1d.weight")[:, 0].T, edges, 1)
        qkv = [
            Convolved(place(weight, self._by_head(0)), place(each, self._by_head(1)))
            for weight, each in zip(weights, taps, strict=True)
        ]
        linears = [self._linear(prefix, f"linear_attn.{name}", self._by_head(axis)) for name, axis in _DELTA]
        rates = place(np.exp(self._read(f"{inner}A_log").astype(np.float32)), exact=True)
        biases = place(self._read(f"{inner}dt_bias"), exact=True)
        return GatedDelta(qkv, linears, rates, biases, self.norm(f"{inner}norm"), model.delta_key_size)

    def _mlp(self, prefix: str, module: str) -> MLP:
        return MLP(*(self._linear(prefix, f"{module}.{name}", axis) for name, axis in _MLP))

    def _mixture(self, prefix: str) -> Mixture:
        model, shared = self._architecture, None
        experts = [self._experts(f"{prefix}mlp.experts", name, axis) for name, axis in _MLP]
        if model.shared_intermediate:
            gate = self.place(f"{prefix}mlp.shared_expert_gate.weight")
            shared = SharedExpert(gate, self._mlp(prefix, "mlp.shared_expert"))
        router = self.place(f"{prefix}mlp.gate.weight")
        return Mixture(router, experts, shared, model.chosen_experts, model.normalize_shares)

    def _by_head(self, axis: int) -> int | None:
        return axis if self._shard_heads else None

    def _linear(self, prefix: str, name: str, split: int | None) -> Linear:
        bias = self.place(f"{prefix}{name}.bias") if f"{prefix}{name}.bias" in self._stored else None
        return Linear(name, self.place(f"{prefix}{name}.weight", split), bias)

    def _experts(self, prefix: str, name: str, split: int) -> ExpertLinear:
        """Loads one projection of all of a layer's experts, which have a tensor each or are fused in one."""
        if f"{prefix}.gate_up_proj" not in self._stored:
            weight = np.stack([self._read(f"{prefix}.{at}.{name}.weight") for at in range(self._architecture.experts)])
        elif name == "down_proj":
            weight = self._read(f"{prefix}.down_proj")
        else:
            weight = np.split(self._read(f"{prefix}.gate_up_proj"), 2, axis=1)[name == "up_proj"]
        return ExpertLinear(f"mlp.experts.{name}", self._devices.place(weight, split))

    def _read(self, name: str) -> np.ndarray:
        if name not in self._stored:
            raise TxError(f"the weights in {self._architecture.folder} have no tensor '{name}'")
        with safe_open(self._architecture.folder / self._stored[name][0], "numpy") as file:
            return file.get_tensor(self._stored[name][1])
