"""Calls any of transformers' language models in one way: for the logits of a few tokens, or for its head's input."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedConfig

from skyrl_train.models import states
from skyrl_train.models.anatomy import blocks


def use_attention(model: Any, implementation: str) -> None:
    """Chooses the attention function by its name in transformers' `AttentionInterface`."""
    configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}
    for config in configs.values():
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation = implementation


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Each weight is used once, so autocast's cache would only hold a copy of the whole model until the pass ends."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def logits_at(model: Any, ids: Tensor, columns: slice, **keywords: Any) -> tuple[Tensor, Any]:
    """The model's own logits for these columns of `ids` alone, and its cache if it returns one."""
    sliced = []

    def choose(head: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        sliced.append(args[0].shape[:2] == ids.shape)
        return (args[0][:, columns],) if sliced[0] else args

    head = model.get_output_embeddings()
    with contextlib.nullcontext() if head is None else head.register_forward_pre_hook(choose):
        logits, cache = _call(model, ids, **keywords)
    return logits if any(sliced) else logits[:, columns], cache


def hidden_states(model: Any, ids: Tensor, **keywords: Any) -> tuple[Tensor, Any]:
    """What the model would give its head, which is not run, and its cache if it returns one."""
    head, given = model.get_output_embeddings(), []

    def take(hidden: Tensor) -> Tensor:
        given.append(hidden)
        return hidden.new_zeros(len(ids), 1, head.weight.shape[0])

    with replaced_forward(head, take):
        cache = _call(model, ids, **keywords)[1]
    return given[0], cache


@contextlib.contextmanager
def replaced_forward(module: Any, forward: Any) -> Iterator[None]:
    """For the length of the block. None stands for that of the module's class."""
    own = vars(module).pop("forward", None)
    if forward is not None:
        module.forward = forward
    try:
        yield
    finally:
        vars(module).pop("forward", None)
        if own is not None:
            module.forward = own


@contextlib.contextmanager
def recomputing(model: Any) -> Iterator[None]:
    """Activation checkpointing for one call of a model: the backward pass runs each block again.

    transformers' own needs training mode, which turns dropout on, and drops the cache. Here a block's second run gets a
    fork of the cache as it was before the first block.
    """
    before: list[Any] = []

    def checkpointed(forward: Any, *args: Any, **keywords: Any) -> Any:
        cache = next((each for each in (*args, *keywords.values()) if isinstance(each, Cache)), None)
        if cache is not None and not before:
            before.append(states.fork(cache))
        runs = iter([cache])

        def run(*args: Any) -> Any:
            own = next(runs, None) if cache is not None else None
            own = states.fork(before[0]) if own is None and cache is not None else own
            swap = lambda each: own if each is cache else each  # noqa: E731
            return forward(*map(swap, args), **{name: swap(each) for name, each in keywords.items()})

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

    with contextlib.ExitStack() as replaced:
        for block in blocks(model).values():
            replaced.enter_context(replaced_forward(block, functools.partial(checkpointed, block.forward)))
        yield


def _call(model: Any, ids: Tensor, *, cache: Any = None, use_cache: bool = False, **keywords: Any) -> tuple[Any, Any]:
    if cache is not None:
        keywords[_cache_keyword(model.forward.__func__)] = cache
    output = model(ids, use_cache=use_cache or cache is not None, **keywords)
    return output.logits, next((each for each in output.values() if isinstance(each, Cache)), None)


@functools.cache
def _cache_keyword(forward: Any) -> str:
    known = inspect.signature(forward).parameters
    return next((name for name in ("cache", "cache_params") if name in known), "past_key_values")
