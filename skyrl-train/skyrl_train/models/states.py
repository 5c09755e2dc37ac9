"""Copies, joins and trims transformers' caches, whatever state a model keeps in them."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedConfig

_BY_TOKEN = ("keys", "values")  # [rows, heads, tokens, dim]; a cache replaces them, and never writes into them
_COUNTS = "cumulative_length"  # the start of the names under which a layer counts its tokens


def fork(cache: Any) -> Any:
    """A cache that can go on without changing this one. A gradient flows back through it."""
    return _combine(lambda name, part: part if name in _BY_TOKEN else _cloned(part), [cache])


def select(cache: Any, rows: Sequence[int]) -> Any:
    """A fork with these rows of the batch. A row may be taken several times."""
    chosen = _combine(lambda name, part: part, [cache])
    chosen.reorder_cache(torch.tensor(rows))
    old = set(map(id, tensors_of(cache)))
    return _combine(lambda name, part: _cloned(part) if id(part) in old else part, [chosen])


def tensors_of(cache: Any) -> list[Tensor]:
    """Always in the same order."""
    found: list[Tensor] = []
    _combine(lambda name, part: found.append(part) if isinstance(part, Tensor) else None, [cache])
    return found


def detached(cache: Any) -> Any:
    """A copy whose tensors are leaves, in which the gradients of all its forks add up."""

    def leaf(name: str, part: Any) -> Any:
        return part.detach().requires_grad_(part.is_floating_point()) if isinstance(part, Tensor) else part

    return _combine(leaf, [cache])


def keep_read_states(cache: Any) -> Any:
    """Makes a cache fit for autograd: a recurrent layer would overwrite the state that it has just read."""
    cache.__class__ = _keeping(cache.__class__)
    return cache


def join(caches: Sequence[Any]) -> Any:
    """One batch of the rows of all, with the shorter padded on the left. The first must be the longest."""

    def joined(name: str, *parts: Any) -> Any:
        if not isinstance(parts[0], Tensor) or parts[0].ndim < 2:
            return _cloned(parts[0])
        if name in _BY_TOKEN:
            parts = tuple(F.pad(part, (0, 0, parts[0].shape[-2] - part.shape[-2], 0)) for part in parts)
        return torch.cat(parts)

    return _combine(joined, caches)


def trim(cache: Any, length: int, kept: int) -> Any:
    """The last `kept` of a cache's `length` columns. Those before must be padding in every row."""

    def trimmed(name: str, part: Any) -> Any:
        if name in _BY_TOKEN and part is not None and part.ndim > 1:
            return part[..., -kept:, :].clone()
        return part - (length - kept) if name.startswith(_COUNTS) and part >= length else part

    return cache if kept == length else _combine(trimmed, [cache])


def sizes_of(cache: Any) -> tuple[int, int]:
    """A cache's bytes: those that grow with its tokens, and the rest."""
    sizes = [0, 0]

    def count(name: str, part: Any) -> None:
        sizes[name not in _BY_TOKEN] += part.nbytes if isinstance(part, Tensor) else 0

    _combine(count, [cache])
    return sizes[0], sizes[1]


def _cloned(part: Any) -> Any:
    return part.clone() if isinstance(part, Tensor) else part


def _combine(leaf: Callable[..., Any], parts: Sequence[Any], name: str = "") -> Any:
    """Walks caches of one structure together. `leaf` gets the name of the attribute, and what each has there."""
    first = parts[0]
    if type(first) in (list, tuple):
        return type(first)(_combine(leaf, each, name) for each in zip(*parts, strict=True))
    if type(first) is dict:
        return {key: _combine(leaf, [part[key] for part in parts], name) for key in first}
    of_cache = isinstance(first, Cache) or type(first).__module__.startswith("transformers.")
    if not of_cache or isinstance(first, PreTrainedConfig):
        return leaf(name, *parts)
    combined = copy.copy(first)
    vars(combined).update({key: _combine(leaf, [vars(part)[key] for part in parts], key) for key in vars(first)})
    return combined


@functools.cache
def _keeping(kind: Any) -> type:
    class Keeping(kind):
        def update_recurrent_state(self, states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            self.layers[layer_idx] = fork(self.layers[layer_idx])
            return super().update_recurrent_state(states, layer_idx, *args, **kwargs)

    return Keeping
