"""Weights travel as checkpoints on the hub hold them: each expert by itself, and a tied head left out."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"

_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def as_stored(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views of a weight that has its name in transformers' modules."""
    if not (fused := _FUSED.fullmatch(name)):
        yield name, tensor
        return
    kinds = fused[2].split("_")
    for index, expert in enumerate(tensor):
        for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
            yield f"{fused[1]}.{index}.{kind}_proj.weight", part


def stored_weights(weights: Mapping[str, Tensor], tied: bool) -> Iterator[tuple[str, Tensor]]:
    for name in weights:
        if not (tied and name == HEAD):
            yield from as_stored(name, weights[name])


class ModuleWeights(Mapping[str, Tensor]):
    """The reverse: stored weights by their names in the modules of `skeleton`. Each is fused when it is asked for."""

    def __init__(self, stored: Mapping[str, Tensor], skeleton: Any) -> None:
        self._stored, self._shapes = stored, skeleton.state_dict()

    def __getitem__(self, name: str) -> Tensor:
        if not _FUSED.fullmatch(name):
            return self._stored[EMBEDDING if name == HEAD and HEAD not in self._stored else name]
        like = self._shapes[name]
        return torch.cat([self._stored[part] for part, _ in as_stored(name, like)]).view(like.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
