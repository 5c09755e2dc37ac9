"""Exports an adapter as the files that peft loads."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyrage
import safetensors.numpy

from tx.error import TxError
from tx.models.adapter import ALPHA, HEAD, Adapter, layers_with
from tx.models.architecture import Architecture

_STACKED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def peft_files(
    adapter: Adapter, architecture: Architecture, base_model: str, *, stacked: bool = False
) -> dict[str, bytes]:
    """Returns peft's two files.

    With `stacked`, a layer's experts share one tensor, as in Tinker's downloads. The cookbook reads only that layout,
    and peft only the other.
    """
    tensors: dict[str, np.ndarray] = {}
    for name, by_layer in adapter.tensors.items():
        target, matrix = name[:-2], f"lora_{name[-1].upper()}.weight"
        for layer, tensor in zip(layers_with(architecture, target), by_layer, strict=True):
            module = HEAD if target == HEAD else f"model.layers.{layer}.{target}"
            experts, _, projection = module.rpartition(".")
            if tensor.ndim == 2:
                modules = {module: tensor}
            elif stacked:
                modules = {f"{experts}.{_STACKED[projection]}": tensor}
            else:
                modules = {f"{experts}.{at}.{projection}": each for at, each in enumerate(tensor)}
            tensors |= {f"base_model.model.{key}.{matrix}": np.ascontiguousarray(modules[key].mT) for key in modules}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": adapter.config.rank,
        "lora_alpha": ALPHA,
        "target_modules": sorted({name[:-2].rpartition(".")[2] for name in adapter.tensors}),
    }
    if architecture.family == "qwen3_5_moe" and adapter.config.train_mlp:
        # transformers fuses the experts, and their gate with their up projection. peft knows that only of Qwen3.
        config["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        config["rank_pattern"] = {"experts.gate_up_proj": 2 * adapter.config.rank}
        config["alpha_pattern"] = {"experts.gate_up_proj": 2 * ALPHA}
    return {
        "adapter_config.json": json.dumps(config, indent=2).encode(),
        "adapter_model.safetensors": safetensors.numpy.save(tensors, {"format": "pt"}),
    }


def parse_recipients(keys: Sequence[str]) -> list[Any]:
    try:
        return [(pyrage.x25519 if key.startswith("age1") else pyrage.ssh).Recipient.from_str(key) for key in keys]
    except pyrage.RecipientError as error:
        raise TxError(f"age_encryption_recipients must be age or SSH public keys: {error}") from error


def encrypted(files: dict[str, bytes], keys: Sequence[str]) -> dict[str, bytes]:
    return {f"{name}.age": pyrage.encrypt(data, parse_recipients(keys)) for name, data in files.items()}
