"""Exports a model that transformers loads, a tensor at a time, or its adapter alone for peft."""

import copy
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from skyrl_train.checkpoints.tensors import Shapes, TrainingState, as_os_error, write_tensors
from skyrl_train.models.distributed import Ranks
from skyrl_train.models.loading import skeleton
from skyrl_train.models.stored_weights import file_names, file_tensors

FILE_BYTES = 5 * 10**9


def export_model(folder: Path, path: str, config: Any, weights: Mapping[str, Tensor], ranks: Ranks) -> None:
    """Writes a model that transformers loads.

    `path` and `config` are the base model's. Each read of `weights` may be a collective.
    """
    model = skeleton(config)
    groups = _by_file({name: weight.shape for name, weight in model.named_parameters()})  # a tied head is not there
    index: dict[str, str] = {}
    for number, shapes in enumerate(groups, 1):
        file = SAFE_WEIGHTS_NAME if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        stored = {key: size for name, shape in shapes.items() for key, size in file_names(name, shape).items()}
        tensors = (tensor for name in shapes for tensor in _parts(name, weights[name], ranks))
        write_tensors(folder / file, stored, tensors, ranks, {"format": "pt"})
        index |= dict.fromkeys(stored, file)
    with ranks.together():
        if ranks.rank == 0:
            _write_configs(folder, path, config, type(model).__name__)
            if len(groups) > 1:
                whole = {"metadata": {"total_size": 4 * model.num_parameters()}, "weight_map": index}
                (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(whole, indent=2), encoding="utf-8")


def export_adapter(folder: Path, adapter: Any, state: TrainingState, ranks: Ranks) -> None:
    """Writes the LoRA adapter alone, in peft's format. `adapter` is peft's wrapper, which may be around a skeleton."""
    weights = {f"base_model.model.{name}": state.read(name, "weight").cpu() for name in state.shapes}
    with ranks.together(), as_os_error():
        if ranks.rank == 0:
            adapter.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)


def _parts(name: str, weight: Tensor, ranks: Ranks) -> list[Tensor]:
    return list(file_tensors(name, weight)) if ranks.rank == 0 else [weight]


def _by_file(shapes: Shapes) -> list[Shapes]:
    groups: list[dict[str, Any]] = []
    room = 0
    for name, shape in shapes.items():
        if (size := 4 * math.prod(shape)) > room:
            groups.append({})
            room = FILE_BYTES
        groups[-1][name], room = shape, room - size
    return list(groups)


def _write_configs(folder: Path, path: str, config: Any, architecture: str) -> None:
    config = copy.deepcopy(config)
    config.dtype, config.architectures = torch.float32, [architecture]
    config.save_pretrained(folder)
    try:
        generation = GenerationConfig.from_pretrained(path)
    except OSError:  # the file is optional
        generation = GenerationConfig.from_model_config(config)
    generation.to_json_file(folder / "generation_config.json")
