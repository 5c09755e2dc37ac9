"""Calls and answers as bytes: JSON and safetensors, never a pickle."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from torch import Tensor

from skyrl_gym.pictures import PictureToken, picture_spans, read_picture, with_pictures
from skyrl_train.learners.base import Example, ForwardOutput, Objective
from skyrl_train.packing import Support, TokenSequence

PROTOCOL_VERSION = 2
MAX_MESSAGE_BYTES = 16 * 2**30
OBJECTIVE = TypeAdapter(Objective)
_COLUMNS = [field.name for field in dataclasses.fields(Example) if field.name != "paths"]


class Message(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Tensor]


def encode(fields: dict[str, Any], tensors: dict[str, Tensor] | None = None) -> bytes:
    text = torch.frombuffer(bytearray(json.dumps(fields).encode()), dtype=torch.uint8)
    return safetensors.torch.save({"json": text, **(tensors or {})})


def decode(data: bytes) -> Message:
    try:
        tensors = safetensors.torch.load(data)
        return Message(dict(json.loads(tensors.pop("json").numpy().tobytes())), tensors)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the body is not a learner's message: {error}") from error


def pack_examples(examples: Sequence[Example]) -> dict[str, Tensor]:
    paths = [path for example in examples for path in example.paths]
    tensors = {"paths": torch.tensor([len(example.paths) for example in examples], dtype=torch.int64)}
    for name in ("ids", "targets"):
        tensors |= _joined(name, [torch.from_numpy(np.array(getattr(path, name), np.int64)) for path in paths])
    pictures = dict.fromkeys(token for path in paths for _, token in picture_spans(path.ids))
    tensors |= _arrays("pictures.files", [np.frombuffer(token.picture.data, np.uint8).copy() for token in pictures])
    tensors |= _arrays("pictures.ids", [np.array(token.ids) for token in pictures])
    tensors |= _arrays("routes", [path.routes for path in paths])
    for name in ("ids", "sizes"):
        tensors |= _arrays(f"support.{name}", [path.support and getattr(path.support, name) for path in paths])
    for name in _COLUMNS:
        tensors |= _joined(name, [getattr(example, name) for example in examples])
    return tensors


def unpack_examples(tensors: dict[str, Tensor]) -> list[Example]:
    ids, targets = ([part.tolist() for part in _split(name, tensors)] for name in ("ids", "targets"))
    files, spans = _split("pictures.files", tensors), _split("pictures.ids", tensors)
    if files:
        pictures = (read_picture(file.numpy().tobytes()) for file in files)
        ids = [*map(functools.partial(with_pictures, [*map(PictureToken, pictures, map(Tensor.tolist, spans))]), ids)]
    routes, members, sizes = (
        [None if part is None else part.numpy() for part in _split(name, tensors)]
        for name in ("routes", "support.ids", "support.sizes")
    )
    supports = [
        None if own is None or each is None else Support(own, each) for own, each in zip(members, sizes, strict=True)
    ]
    paths = map(TokenSequence, ids, targets, supports, routes)
    columns = {name: _split(name, tensors) for name in _COLUMNS}
    return [
        Example([*itertools.islice(paths, count)], **{name: column[at] for name, column in columns.items()})
        for at, count in enumerate(tensors["paths"].tolist())
    ]


def pack_pass(result: ForwardOutput) -> Message:
    figures = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return Message(figures, _joined("scores", figures.pop("scores")))


def unpack_pass(figures: dict[str, Any], tensors: dict[str, Tensor]) -> ForwardOutput:
    return ForwardOutput(_split("scores", tensors), **figures)


def _arrays(name: str, parts: Sequence[Any]) -> dict[str, Tensor]:
    return _joined(name, [None if part is None else torch.from_numpy(part) for part in parts])


def _joined(name: str, parts: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """Joins tensors into one, beside their lengths. A length of -1 stands for None."""
    present = [part.detach() for part in parts if part is not None]
    lengths = torch.tensor([-1 if part is None else len(part) for part in parts], dtype=torch.int64)
    return {name: torch.cat(present) if present else torch.empty(0), f"{name}.lengths": lengths}


def _split(name: str, tensors: dict[str, Tensor]) -> list[Any]:
    lengths = tensors[f"{name}.lengths"].tolist()
    parts = iter(tensors[name].split([length for length in lengths if length >= 0] or [0]))
    return [None if length < 0 else next(parts) for length in lengths]
