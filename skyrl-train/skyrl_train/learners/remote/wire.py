"""Calls and answers as bytes: JSON and safetensors, never a pickle."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from torch import Tensor

from skyrl_gym.pictures import PictureToken, picture_spans, read_picture, with_pictures
from skyrl_train.learners.base import Example, ForwardOutput, Objective, Share
from skyrl_train.packing import Support, TokenSequence
from skyrl_train.sequences import Runs

PROTOCOL_VERSION = 3
MAX_MESSAGE_BYTES, MAX_SHARE_BYTES = 2**28, 16 * 2**30
OBJECTIVE = TypeAdapter(Objective)
_COLUMNS = [field.name for field in dataclasses.fields(Example) if field.name != "paths"]


class Message(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Tensor]


def encode(fields: dict[str, Any], tensors: dict[str, Tensor] | None = None) -> bytes:
    arrays = {name: tensor.contiguous().numpy() for name, tensor in (tensors or {}).items()}  # these save faster
    return safetensors.numpy.save({"json": np.frombuffer(json.dumps(fields).encode(), np.uint8), **arrays})


def decode(data: bytes) -> Message:
    try:
        tensors = safetensors.torch.load(data)
        return Message(dict(json.loads(tensors.pop("json").numpy().tobytes())), tensors)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the body is not a learner's message: {error}") from error


def pack_examples(examples: Sequence[Example], columns: Sequence[str] = _COLUMNS) -> dict[str, Tensor]:
    paths = [path for example in examples for path in example.paths]
    tensors = {"paths": torch.tensor([len(example.paths) for example in examples], dtype=torch.int64)}
    runs = [[(run.start, run.stop, run.step) for run in Runs.of(path.targets).runs] for path in paths]
    tensors |= _arrays("ids", [path.array for path in paths])
    tensors |= _arrays("targets", [np.array(own, np.int64).reshape(-1, 3) for own in runs])
    pictures = dict.fromkeys(token for path in paths if path.has_pictures for _, token in picture_spans(path.ids))
    tensors |= _arrays("pictures.files", [np.frombuffer(token.picture.data, np.uint8) for token in pictures])
    tensors |= _arrays("pictures.ids", [np.array(token.ids) for token in pictures])
    tensors |= _arrays("routes", [path.routes for path in paths])
    for name in ("ids", "sizes"):
        tensors |= _arrays(f"support.{name}", [path.support and getattr(path.support, name) for path in paths])
    for name in columns:
        tensors |= _joined(name, [getattr(example, name) for example in examples])
    return tensors


def unpack_examples(tensors: dict[str, Tensor]) -> list[Example]:
    ids = [part.tolist() for part in _split("ids", tensors)]
    targets = [Runs(itertools.starmap(range, part.tolist())) for part in _split("targets", tensors)]
    counts = tensors["paths"].tolist()
    files, spans = _split("pictures.files", tensors), _split("pictures.ids", tensors)
    if files:
        pictures = (read_picture(file.numpy().tobytes()) for file in files)
        ids = [*map(functools.partial(with_pictures, [*map(PictureToken, pictures, map(Tensor.tolist, spans))]), ids)]
    routes, members, sizes = (
        [None if part is None else part.numpy() for part in _split(name, tensors, len(ids))]
        for name in ("routes", "support.ids", "support.sizes")
    )
    supports = [
        None if own is None or each is None else Support(own, each) for own, each in zip(members, sizes, strict=True)
    ]
    paths = map(TokenSequence, ids, targets, supports, routes)
    columns, examples = {name: _split(name, tensors, len(counts)) for name in _COLUMNS}, []
    for at, count in enumerate(counts):
        own, given = [*itertools.islice(paths, count)], {name: column[at] for name, column in columns.items()}
        if given["advantages"] is None:
            given["advantages"] = torch.zeros(sum(len(path.targets) for path in own))
        examples.append(Example(own, **given))
    return examples


def encode_share(share: Share, *, trains: bool) -> bytes:
    """A pass that does not train needs only the sequences."""
    fields = {name: getattr(share, name) for name in ("micro_batches", "budget", "wants_entropies")}
    own = {name: each for name in ("weights", "figures") if (each := getattr(share, name)) is not None}
    return encode(fields, pack_examples(share, _COLUMNS if trains else ()) | own)


def decode_share(data: bytes) -> Share:
    fields, tensors = decode(data)
    return Share(unpack_examples(tensors), weights=tensors.get("weights"), figures=tensors.get("figures"), **fields)


def pack_pass(result: ForwardOutput) -> Message:
    """The mini-batch's totals, and the share's scores."""
    totals = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    tensors, entropies = _joined("scores", totals.pop("scores")), totals.pop("entropies")
    return Message(totals, tensors if entropies is None else tensors | _joined("entropies", entropies))


def unpack_pass(totals: dict[str, Any], shares: Sequence[dict[str, Tensor]]) -> ForwardOutput:
    scores, entropies = ([part for each in shares for part in _split(name, each)] for name in ("scores", "entropies"))
    return ForwardOutput(scores, entropies=entropies or None, **totals)


def _arrays(name: str, parts: Sequence[Any]) -> dict[str, Tensor]:
    """Joins arrays into one tensor, beside their lengths. A length of -1 stands for None. If all are, nothing goes."""
    if not (present := [part for part in parts if part is not None]):
        return {}
    lengths = np.array([-1 if part is None else len(part) for part in parts], np.int64)
    return {name: torch.from_numpy(np.concatenate(present)), f"{name}.lengths": torch.from_numpy(lengths)}


def _joined(name: str, parts: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """As `_arrays`. A tensor that repeats one number, as an episode's advantage does, goes as that and a count."""
    repeats = [len(part) if part is not None and part.stride() == (0,) else 0 for part in parts]
    arrays = [
        None if part is None else part.detach().numpy()[: 1 if count else None]
        for part, count in zip(parts, repeats, strict=True)
    ]
    return _arrays(name, arrays) | ({f"{name}.repeats": torch.tensor(repeats)} if any(repeats) else {})


def _split(name: str, tensors: dict[str, Tensor], absent: int = 0) -> list[Any]:
    """The parts that were joined under a name, or so many Nones if it is `absent`."""
    if name not in tensors:
        return [None] * absent
    lengths = tensors[f"{name}.lengths"].tolist()
    parts = iter(tensors[name].split([length for length in lengths if length >= 0]))
    found: list[Any] = [None if length < 0 else next(parts) for length in lengths]
    for at, count in enumerate(tensors[f"{name}.repeats"].tolist() if f"{name}.repeats" in tensors else ()):
        found[at] = found[at].expand(count) if count else found[at]
    return found
