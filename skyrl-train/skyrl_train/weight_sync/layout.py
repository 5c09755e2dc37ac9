"""Lays out weights for a sync, and cuts them into buckets, so that it needs little memory whatever the model's size.

Each expert travels by itself, and a tied head is left out.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from skyrl_train.models.anatomy import text_weights
from skyrl_train.weight_sync.base import Message

HEAD = "lm_head.weight"

_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")

type Bucket = dict[str, Tensor]


def as_stored(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Splits a weight, named as in transformers' modules, into views that are named as a checkpoint stores them."""
    if not (fused := _FUSED.fullmatch(name)):
        yield name, tensor
        return
    kinds = fused[2].split("_")
    for index, expert in enumerate(tensor):
        for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
            yield f"{fused[1]}.{index}.{kind}_proj.weight", part


def tied_to(model: Any) -> str | None:
    """The name of the weight that is the model's head too, if there is one."""
    weights = text_weights(model)
    return next((name for name, weight in weights.items() if weight is weights.get(HEAD) and name != HEAD), None)


def stored_weights(weights: Mapping[str, Tensor], tied: bool) -> Iterator[tuple[str, Tensor]]:
    for name in weights:
        if not (tied and name == HEAD):
            yield from as_stored(name, weights[name])


class ModuleWeights(Mapping[str, Tensor]):
    """Gives stored weights by their names in the modules of `skeleton`: the reverse of `stored_weights`.

    Each is fused when it is asked for.
    """

    def __init__(self, stored: Mapping[str, Tensor], skeleton: Any) -> None:
        self._stored, self._shapes, self._tied_to = stored, text_weights(skeleton), tied_to(skeleton)

    def __getitem__(self, name: str) -> Tensor:
        if not _FUSED.fullmatch(name):
            return self._stored[self._tied_to if name == HEAD and self._tied_to else name]
        like = self._shapes[name]
        return torch.cat([self._stored[part] for part, _ in as_stored(name, like)]).view(like.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def buckets(weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, limit: int) -> Iterator[Bucket]:
    """Casts weights to `dtype`, and groups them into buckets of at most `limit` bytes, or one tensor.

    Vectors stay as they are: they are small, and norms run in float32.
    """
    bucket: Bucket = {}
    for name, weight in weights:
        tensor = (
            weight.detach().to(dtype if weight.dim() > 1 and weight.is_floating_point() else weight.dtype).contiguous()
        )
        if bucket and size_of(bucket) + tensor.nbytes > limit:
            yield bucket
            bucket = {}
        bucket[name] = tensor
    if bucket:
        yield bucket


def size_of(bucket: Bucket) -> int:
    return sum(tensor.nbytes for tensor in bucket.values())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(bucket: Bucket) -> Message:
    return {
        "names": list(bucket),
        "dtypes": [dtype_name(tensor.dtype) for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }
