"""Loads Hugging Face safetensors onto the device mesh as a model, a tensor at a time."""

import json

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from tx.error import TxError
from tx.layers.attention import Attention
from tx.layers.linear import ExpertLinear, Linear
from tx.layers.mlp import MLP, Mixture
from tx.layers.norm import RMSNorm
from tx.models.adapter import HEAD
from tx.models.architecture import Architecture
from tx.models.decoder import Head, Layer, Model
from tx.models.devices import Devices
from tx.settings import ComputeSettings

# The axis that is split. Widening layers split their outputs and narrowing ones their inputs, so a pair needs one sum.
_IN, _OUT = -2, -1
_MLP = (("gate_proj", _OUT), ("up_proj", _OUT), ("down_proj", _IN))
_ATTENTION = (("q_proj", _OUT), ("k_proj", _OUT), ("v_proj", _OUT), ("o_proj", _IN))


def load_model(architecture: Architecture, settings: ComputeSettings) -> Model:
    devices = Devices(settings)
    if settings.shard_attention_heads and architecture.kv_heads % devices.shards:
        raise TxError(
            f"the model's {architecture.kv_heads} KV heads do not divide over {devices.shards} devices; "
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
        index = architecture.folder / "model.safetensors.index.json"
        if index.exists():
            self._files: dict[str, str] = json.loads(index.read_text())["weight_map"]
        else:
            with safe_open(architecture.folder / "model.safetensors", "numpy") as file:
                self._files = dict.fromkeys(file.keys(), "model.safetensors")

    def layer(self, at: int) -> Layer:
        model, prefix = self._architecture, f"model.layers.{at}."
        attention = Attention(
            [
                self._linear(prefix, f"self_attn.{name}", axis if self._shard_heads else None)
                for name, axis in _ATTENTION
            ],
            None if model.family == "llama" else [self.norm(f"{prefix}self_attn.{name}_norm") for name in "qk"],
            model.frequencies,
        )
        mlp: MLP | Mixture
        if model.sparse[at]:
            gate, up, down = (self._experts(f"{prefix}mlp.experts", name, axis) for name, axis in _MLP)
            router = self.place(f"{prefix}mlp.gate.weight")
            mlp = Mixture(router, gate, up, down, model.chosen_experts, model.normalize_shares)
        else:
            mlp = MLP(*(self._linear(prefix, f"mlp.{name}", axis) for name, axis in _MLP))
        return Layer(
            self.norm(f"{prefix}input_layernorm"), attention, self.norm(f"{prefix}post_attention_layernorm"), mlp
        )

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(self.place(f"{name}.weight"), self._architecture.epsilon)

    def place(self, name: str, split: int | None = None) -> jax.Array:
        return self._devices.place(self._read(name).T, split)

    def _linear(self, prefix: str, name: str, split: int | None) -> Linear:
        bias = self.place(f"{prefix}{name}.bias") if f"{prefix}{name}.bias" in self._files else None
        return Linear(name, self.place(f"{prefix}{name}.weight", split), bias)

    def _experts(self, prefix: str, name: str, split: int) -> ExpertLinear:
        """Loads one projection of all of a layer's experts.

        Released models have a tensor for each expert; transformers can also save them fused.
        """
        if f"{prefix}.gate_up_proj" not in self._files:
            weight = np.stack([self._read(f"{prefix}.{at}.{name}.weight") for at in range(self._architecture.experts)])
        elif name == "down_proj":
            weight = self._read(f"{prefix}.down_proj")
        else:
            weight = np.split(self._read(f"{prefix}.gate_up_proj"), 2, axis=1)[name == "up_proj"]
        return ExpertLinear(f"mlp.experts.{name}", self._devices.place(weight.mT, split))

    def _read(self, name: str) -> np.ndarray:
        if name not in self._files:
            raise TxError(f"the weights in {self._architecture.folder} have no tensor '{name}'")
        with safe_open(self._architecture.folder / self._files[name], "numpy") as file:
            return file.get_tensor(name)
