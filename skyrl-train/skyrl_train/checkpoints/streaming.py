"""Writing a safetensors file a tensor at a time. The library's own writer needs them all in memory."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from skyrl_train.models.ranks import Ranks

type Shapes = Mapping[str, Sequence[int]]


def write_tensors(
    path: Path, shapes: Shapes, tensors: Iterable[Tensor], ranks: Ranks, metadata: Mapping[str, str] | None = None
) -> None:
    """Rank 0 writes `tensors` as float32, in the order of `shapes`. Making each may be a collective."""
    remaining = iter(tensors)
    with ranks.together(), _drained(remaining):
        if ranks.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(_header(shapes, metadata))
                for (name, shape), tensor in zip(shapes.items(), remaining, strict=True):
                    assert tensor.shape == tuple(shape), f"{name} is {tuple(tensor.shape)}, not {tuple(shape)}"
                    file.write(tensor.detach().to("cpu", torch.float32).contiguous().view(-1).numpy().data)


@contextlib.contextmanager
def _drained(tensors: Iterator[Tensor]) -> Iterator[None]:
    """A rank that does not write, or no longer can, still takes its part in making the tensors."""
    try:
        yield
    finally:
        for _ in tensors:
            pass


def _header(shapes: Shapes, metadata: Mapping[str, str] | None) -> bytes:
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, shape in shapes.items():
        end = offset + 4 * math.prod(shape)
        entries[name], offset = {"dtype": "F32", "shape": list(shape), "data_offsets": [offset, end]}, end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
