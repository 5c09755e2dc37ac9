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


def peft_files(adapter: Adapter, architecture: Architecture, base_model: str) -> dict[str, bytes]:
    tensors: dict[str, np.ndarray] = {}
    for name, stacked in adapter.tensors.items():
        target, matrix = name[:-2], f"lora_{name[-1].upper()}.weight"
        for layer, tensor in zip(layers_with(architecture, target), stacked, strict=True):
            module = HEAD if target == HEAD else f"model.layers.{layer}.{target}"
            experts, _, projection = module.rpartition(".")
            modules = {module: tensor} if tensor.ndim == 2 else {}
            modules = modules or {f"{experts}.{at}.{projection}": each for at, each in enumerate(tensor)}
            tensors |= {f"base_model.model.{key}.{matrix}": np.ascontiguousarray(modules[key].T) for key in modules}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": adapter.config.rank,
        "lora_alpha": ALPHA,
        "target_modules": sorted({name[:-2].rpartition(".")[2] for name in adapter.tensors}),
    }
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
