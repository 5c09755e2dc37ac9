"""A decode step's attention on a GPU: one kernel a layer, which reads the KV cache where it lies."""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int32
from torch import Tensor

from skyrl_train.error import first_line
from skyrl_train.inference_engines.native.attention import DecodeAttention, Heads
from skyrl_train.inference_engines.native.kv_cache import RESERVED_SLOTS, LayerCache
from skyrl_train.inference_engines.native.scheduler import Span
from skyrl_train.models.attention import beside_sinks

logger = logging.getLogger(__name__)

PROGRAMS = 512  # about four for each of an H100's multiprocessors
MAX_PARTS = 16
NO_WINDOW = 2**30


class SlotTable(NamedTuple):
    """Every sequence's slots, end to end. Sequence `i` has `slots[bounds[i] : bounds[i + 1]]`."""

    slots: Int32[Tensor, " slots"]
    bounds: Int32[Tensor, " sequences_and_one"]

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device) -> "SlotTable":
        slots = np.concatenate([span.slots for span in spans], dtype=np.int32)
        bounds = np.cumsum([0, *(len(span.slots) for span in spans)], dtype=np.int32)
        return cls(*(torch.from_numpy(part).to(device, non_blocking=True) for part in (slots, bounds)))


@torch.library.custom_op("skyrl::attend_in_parts", mutates_args=())
def attend_in_parts(
    query: Tensor, cache: Tensor, slots: Tensor, bounds: Tensor, parts: int, window: int, cap: float
) -> tuple[Tensor, Tensor]:
    """The attention and the log-sum-exp of each part of each sequence. As an operator, dispatch modes can see it."""
    from skyrl_train.inference_engines.native.decode_kernel import launch

    return launch(query, cache, slots, bounds, parts, window, cap)


@attend_in_parts.register_fake
def _shapes(
    query: Tensor, cache: Tensor, slots: Tensor, bounds: Tensor, parts: int, window: int, cap: float
) -> tuple[Tensor, Tensor]:
    outs = query.new_empty(len(query), parts, *query.shape[1:], dtype=torch.float32)
    return outs, outs.new_empty(outs.shape[:-1])


class KernelAttention:
    """Gives what `DecodeAttention` gives. Its shapes depend only on the batch's size, so a graph can replay it."""

    def __init__(self, table: SlotTable, window: int | None = None, cap: float | None = None) -> None:
        self._table, self._window, self._cap = table, window or NO_WINDOW, float(cap or 0)

    def __call__(self, query: Heads, cache: LayerCache, sinks: Tensor | None = None) -> Heads:
        parts = min(max(PROGRAMS // (len(query) * cache.shape[2]), 1), MAX_PARTS)
        outs, lses = attend_in_parts(query, cache, *self._table, parts, self._window, self._cap)
        out = outs[:, 0] if parts == 1 else (outs * lses.softmax(1)[..., None]).sum(1)
        return (out if sinks is None else beside_sinks(out, lses.logsumexp(1), sinks)).to(query.dtype)


def decode_attention(
    spans: Sequence[Span],
    table: SlotTable | None,
    heads: int,
    cache: LayerCache,
    window: int | None = None,
    cap: float | None = None,
) -> DecodeAttention | KernelAttention:
    """The kernel, if the step has a `table` and the kernel works for such a layer. Otherwise the plain path."""
    if table is not None and kernel_works(cache.device, cache.dtype, heads, *cache.shape[2:], cap):
        return KernelAttention(table, window, cap)
    return DecodeAttention(spans, heads, cache, window, cap)


@functools.cache
def kernel_works(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int, cap: float | None
) -> bool:
    """Tries the kernel against the plain path, on scattered sequences of several lengths, with a window and without."""
    random, size = np.random.default_rng(0), 400
    spans = [Span([0], RESERVED_SLOTS + random.permutation(size)[:length]) for length in (1, 70, 333)]
    query, cache = (
        torch.from_numpy(random.standard_normal(shape, np.float32)).to(device, dtype)
        for shape in ((len(spans), heads, dim), (RESERVED_SLOTS + size, 2, kv_heads, dim))
    )
    try:
        for window in (None, 100):
            found = KernelAttention(SlotTable.of(spans, device), window, cap)(query, cache)
            gap = float((found - DecodeAttention(spans, heads, cache, window, cap)(query, cache)).abs().max())
            if not gap <= (1e-4 if dtype == torch.float32 else 0.05):
                raise ValueError(f"it differs from the plain path by {gap:.2g}")
    except Exception as error:
        logger.warning("the decoding kernel does not work here, so each step copies its KV: %s", first_line(error))
        return False
    return True
