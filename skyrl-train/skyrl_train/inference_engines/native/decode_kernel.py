"""The Triton kernel that attends to the KV cache in place. Import it only on a GPU: other builds of torch lack Triton.

A program takes one sequence, one key head and one part of the sequence's slots, so that a few long sequences still fill
the GPU (Dao et al. 2023, "Flash-Decoding for long-context inference").
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_BYTES = 2**14  # of keys, read at once


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    queries,
    cache,
    slots,
    bounds,
    outs,
    lses,
    row_stride,
    head_stride,
    window,
    scale,
    cap,
    CAPS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TILE: tl.constexpr,
):
    row, kv_head, part, parts = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    end = tl.load(bounds + row + 1)
    start = tl.maximum(tl.load(bounds + row), end - window)
    share = tl.cdiv(end - start, parts * TILE) * TILE
    first = start + part * share
    last = tl.minimum(first + share, end)

    members, dims = tl.arange(0, GROUP_TILE), tl.arange(0, DIM_TILE)[None, :]
    heads = kv_head * GROUP + members
    real = (members < GROUP)[:, None] & (dims < DIM)
    query = tl.load(queries + row * row_stride + heads[:, None] * head_stride + dims, mask=real, other=0.0)

    top = tl.full([GROUP_TILE], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_TILE], tl.float32)
    out = tl.zeros([GROUP_TILE, DIM_TILE], tl.float32)
    for at in range(first, last, TILE):
        places = at + tl.arange(0, TILE)
        slot = tl.load(slots + places, mask=places < last, other=0).to(tl.int64)  # a cache may pass 2^31 numbers
        keys = cache + (slot[:, None] * 2 * KV_HEADS + kv_head) * DIM + dims
        there = (places < last)[:, None] & (dims < DIM)
        scores = tl.dot(query, tl.trans(tl.load(keys, mask=there, other=0.0)), input_precision="ieee") * scale
        if CAPS:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # cap * tanh(scores / cap)
        scores = tl.where((places < last)[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        values = tl.load(keys + KV_HEADS * DIM, mask=there, other=0.0)
        out = out * decay[:, None] + tl.dot(shares.to(values.dtype), values, input_precision="ieee")
        total = total * decay + tl.sum(shares, 1)
        top = new_top

    total = tl.where(total > 0, total, 1.0)  # a part with no slots gives zeros, and a log-sum-exp of -inf
    written = (row * parts + part) * KV_HEADS * GROUP + heads
    tl.store(outs + written[:, None] * DIM + dims, out / total[:, None], mask=real)
    tl.store(lses + written, top + tl.log(total), mask=members < GROUP)


def constants(heads: int, cache: Tensor, cap: float) -> dict[str, int]:
    """What the kernel is compiled for. Triton's products need at least 16 on each side."""
    kv_heads, dim = cache.shape[2:]
    group_tile, dim_tile = (max(triton.next_power_of_2(size), 16) for size in (heads // kv_heads, dim))
    tile = min(max(_TILE_BYTES // (dim_tile * cache.itemsize), 16), 64)
    sizes = {"KV_HEADS": kv_heads, "GROUP": heads // kv_heads, "DIM": dim}
    return {"CAPS": bool(cap), **sizes, "GROUP_TILE": group_tile, "DIM_TILE": dim_tile, "TILE": tile}


def launch(
    query: Tensor, cache: Tensor, slots: Tensor, bounds: Tensor, parts: int, window: int, cap: float
) -> tuple[Tensor, Tensor]:
    rows, heads, dim = query.shape
    query = query if query.stride(2) == 1 else query.contiguous()
    outs = query.new_empty(rows, parts, heads, dim, dtype=torch.float32)
    lses = outs.new_empty(rows, parts, heads)
    numbers = query.stride(0), query.stride(1), window, dim**-0.5, cap
    _attend[rows, cache.shape[2], parts](
        query, cache, slots, bounds, outs, lses, *numbers, **constants(heads, cache, cap)
    )
    return outs, lses
