"""Tree attention by FlexAttention, which skips the blocks in which no query sees a key."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from skyrl_train.error import first_line
from skyrl_train.packing import Segment

logger = logging.getLogger(__name__)

BLOCK = 128


def block_mask(runs: Sequence[Segment], device: torch.device) -> BlockMask:
    """Builds FlexAttention's mask for a tree. It covers the nodes and their padding; a padding node sees only itself.

    A key is seen from its own place to its subtree's end. So the least and the greatest end in a block of keys tell
    which blocks of queries see all of it or any of it, and no table of nodes by nodes is ever made.
    """
    starts, stops, run_ends = torch.tensor(runs).T
    nodes = runs[-1].stop
    size = max(nodes + -nodes % BLOCK, 2 * BLOCK)  # a dimension of 1 would be compiled apart
    ends = torch.cat([run_ends.repeat_interleave(stops - starts), torch.arange(nodes, size) + 1]).int().to(device)
    least, greatest = ends.view(-1, BLOCK).aminmax(dim=1)
    firsts = torch.arange(0, size, BLOCK, device=device)
    queries = firsts[:, None]
    whole = (firsts < queries) & (queries + BLOCK <= least)
    partly = (firsts <= queries) & (queries < greatest) & ~whole

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(*_listed(partly), *_listed(whole), BLOCK_SIZE=BLOCK, mask_mod=sees)


def attend_by_blocks(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float) -> Tensor:
    nodes = query.shape[2]
    padded = [F.pad(part, (0, 0, 0, mask.seq_lengths[0] - nodes)).contiguous() for part in (query, key, value)]
    for part in padded:  # only the length may vary: the kernel is made for a number and a size of heads
        torch._dynamo.mark_static(part, [0, 1, 3])
    with torch.autocast(query.device.type, enabled=False), torch._dynamo.config.patch(recompile_limit=64):
        return _compiled()(*padded, mask, scale)[:, :, :nodes]


@functools.cache
def flex_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether FlexAttention runs on this device.

    It needs Triton, a C compiler, a recent GPU and heads of at least 16, so the sure way to know is to try.
    """
    try:
        if os.environ.get("TORCHDYNAMO_DISABLE") == "1":  # under which it would run, with a dense mask
            raise RuntimeError("TORCHDYNAMO_DISABLE is set")
        with torch.enable_grad():
            parts = [torch.zeros(1, 2, 3, head_size, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]
            query, key, value = parts
            attend_by_blocks(
                query, key, value, block_mask([Segment(0, 3, 3)], device), head_size**-0.5
            ).sum().backward()
    except Exception as error:
        logger.warning("FlexAttention does not work here, so attention repeats shared prefixes: %s", first_line(error))
        return False
    return True


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys, and which."""
    marks = blocks.int()[None, None]
    return marks.sum(-1, dtype=torch.int32), marks.argsort(dim=-1, descending=True, stable=True).int()


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float) -> Any:
    return flex_attention(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    """Compiles the attention, once.

    With `fullgraph` it raises where it would otherwise run uncompiled, which makes a dense mask.
    """
    return torch.compile(_attend, dynamic=True, fullgraph=True)
