"""A model's weights as its files have them, read one at a time."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from skyrl_train.error import ModelError

# transformers holds a layer's experts in two tensors, and its files have these for each expert.
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_TIED = ("model.embed_tokens.weight", "lm_head.weight")


def file_names(name: str, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
    """The tensors that stand for a weight in a file, with their shapes. End to end, they are that weight."""
    if not (fused := re.fullmatch(r"(.*\.experts)\.(gate_up_proj|down_proj)", name)):
        return {name: tuple(shape)}
    (experts, rows, columns), kinds = shape, _FUSED[fused[2]]
    return {f"{fused[1]}.{at}.{kind}.weight": (rows // len(kinds), columns) for at in range(experts) for kind in kinds}


def file_tensors(name: str, weight: Tensor) -> Iterator[Tensor]:
    shapes = list(file_names(name, weight.shape).values())
    return iter(weight.reshape(len(shapes), *shapes[0]))


class StoredWeights:
    """Reads single weights from a model's safetensors files, in a folder or under a name on the hub."""

    def __init__(self, path: str, config: Any) -> None:
        self._path, self._tied = path, config.tie_word_embeddings
        try:
            self._files = {name: file for file in _files(path) for name in safe_open(file, "pt").offset_keys()}
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(f"cannot load the weights of '{path}': {reason}") from error

    def read(self, name: str, shape: Sequence[int], experts: slice = slice(None)) -> Tensor:
        """Reads one weight by its name in transformers, in the stored type.

        It is mapped from the file, so taking a slice reads only that slice.

        Experts are copied together instead, so say which are wanted.
        """
        if self._find(name) is not None or len(parts := file_names(name, shape)) == 1:
            return self._read(name, tuple(shape), {})[experts]
        opened: dict[str, Any] = {}
        wanted = list(itertools.batched(parts.items(), len(parts) // shape[0]))[experts]
        return torch.stack([self._read(*part, opened) for expert in wanted for part in expert]).view(-1, *shape[1:])

    def _find(self, name: str) -> str | None:
        spellings = (name, name.removeprefix("model."), *(_TIED if self._tied and name in _TIED else ()))
        return next((spelling for spelling in spellings if spelling in self._files), None)

    def _read(self, name: str, shape: tuple[int, ...], opened: dict[str, Any]) -> Tensor:
        if (stored := self._find(name)) is None:
            raise ModelError(f"'{self._path}' lacks some of its weights, such as {name}")
        if (file := self._files[stored]) not in opened:
            opened[file] = safe_open(file, "pt")
        weight = opened[file].get_tensor(stored)
        if weight.shape != shape:
            raise ModelError(f"'{self._path}' has {name} as {tuple(weight.shape)}, and its config makes it {shape}")
        return weight


def _files(path: str) -> list[str]:
    if single := cached_file(path, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
        return [single]
    if not (index := cached_file(path, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)):
        raise OSError(f"it has no {SAFE_WEIGHTS_NAME}")
    with open(index, encoding="utf-8") as file:
        return [str(cached_file(path, name)) for name in sorted(set(json.load(file)["weight_map"].values()))]
