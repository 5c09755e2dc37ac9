"""Tree attention over plain packing: each leaf's path is a causal sequence of its own, so prefixes are repeated."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from skyrl_train.packing.tree import Run


class PlainPacking:
    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        paths: list[Tensor] = []
        stem: list[Run] = []
        for run in runs:
            stem = [*(above for above in stem if above.end > run.start), run]
            if run.stop == run.end:
                paths.append(torch.cat([torch.arange(start, stop) for start, stop, _ in stem]))
        nodes = torch.cat(paths)
        # Depth-first, a node's first copy is the first to pass all before it.
        firsts = torch.searchsorted(nodes.cummax(0).values, torch.arange(runs[-1].stop))
        self.lengths = [len(path) for path in paths]
        self._bounds = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=device)
        self._nodes, self._firsts = nodes.to(device), firsts.to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Not every kernel takes fewer key heads than query heads.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        query, key, value = (part[0].transpose(0, 1).index_select(0, self._nodes) for part in (query, key, value))
        if has_flash(query):
            sizes = (self._bounds, self._bounds, max(self.lengths), max(self.lengths))
            out = varlen_attn(query, key, value, *sizes, scale=scale, window_size=(-1, 0))
            assert isinstance(out, Tensor)
        else:
            out = self._one_by_one(query, key, value, scale)
        return out.index_select(0, self._firsts).transpose(0, 1)[None]

    def _one_by_one(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        paths = zip(*(part.transpose(0, 1)[None].split(self.lengths, 2) for part in (query, key, value)), strict=True)
        outs = [F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in paths]
        return torch.cat(outs, 2)[0].transpose(0, 1)


def has_flash(query: Tensor) -> bool:
    """Flash attention takes 16-bit numbers, on Ampere or later."""
    fits = query.is_cuda and query.element_size() == 2 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return fits and torch.cuda.get_device_capability(query.device) >= (8, 0)
