"""A sync's folder: safetensors files, one a bucket. Whole weights are a checkpoint that any engine loads."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from skyrl_train import storage
from skyrl_train.checkpoints.tensors import as_os_error
from skyrl_train.error import CheckpointError
from skyrl_train.weight_sync.layout import Bucket

FORMAT = "1"
ADAPTER_CONFIG = "adapter_config.json"
_CHANGES_THE_MERGE = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters")


def write_bucket(folder: Path, kind: str, index: int, bucket: Bucket) -> None:
    path = folder / f"{kind}-{index:05}.safetensors"
    with storage.reporting(path), as_os_error():
        folder.mkdir(parents=True, exist_ok=True)
        save_file(bucket, path, {"format": "pt", "skyrl_sync_format": FORMAT})


def read_tensors(folder: Path, kind: str) -> Iterator[tuple[str, Tensor]]:
    """Reads a sync's tensors by name. They are copies, since the folder is removed while they are in use."""
    if not (paths := sorted(folder.glob(f"{kind}*.safetensors"))):
        raise CheckpointError(f"{folder} has no {kind}*.safetensors; the engine must see the learner's folders")
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                if (found := (file.metadata() or {}).get("skyrl_sync_format", FORMAT)) != FORMAT:
                    raise CheckpointError(f"{path} has format {found}, and this release reads {FORMAT}")
                for name in file.offset_keys():
                    yield name, file.get_tensor(name).clone()
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def merge_adapter(base: Mapping[str, Tensor], folder: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    """The weights that peft's files change, with the adapter merged in float32."""
    factors = {name.removeprefix("base_model.model."): part.float() for name, part in read_tensors(folder, "adapter")}
    layers = {name.rpartition(".lora_")[0] for name in factors}
    try:
        settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if used := [key for key in _CHANGES_THE_MERGE if settings.get(key)]:
            raise CheckpointError(f"the adapter in {folder} uses {used[0]}, and only plain LoRA can be merged")
        scale, merged = settings["lora_alpha"] / settings["r"], {}
        for layer in layers:
            change = factors[f"{layer}.lora_B.weight"] @ factors[f"{layer}.lora_A.weight"] * scale
            change = change.T.contiguous() if settings.get("fan_in_fan_out") else change
            merged[f"{layer}.weight"] = change.add_(base[f"{layer}.weight"]).to(dtype)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise CheckpointError(f"{folder} holds no LoRA adapter of this model: {error!r}") from error
    return merged
