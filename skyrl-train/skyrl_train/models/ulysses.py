"""Attention over a tree whose nodes are divided among ranks. Jacobs et al. 2023, "DeepSpeed Ulysses"."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor

from skyrl_train.models.collectives import all_to_all
from skyrl_train.models.tree_attention import Kernel, TreeLayout
from skyrl_train.packing.tree import Run


class UlyssesLayout(TreeLayout):
    """Each rank has an equal slice of the nodes, in order. It trades them for all nodes of a slice of the heads."""

    def __init__(
        self, runs: Sequence[Run], device: torch.device, kernel: Kernel | None, group: dist.ProcessGroup
    ) -> None:
        super().__init__(runs, device, kernel)
        self._group = group

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Float[Tensor, "1 heads nodes dim"]:
        ranks, (_, heads, nodes, dim) = self._group.size(), query.shape
        if (copies := ranks // math.gcd(ranks, key.shape[1])) > 1:  # too few key heads to divide
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        out = super().attend(self._by_heads(query), self._by_heads(key), self._by_heads(value), scale)
        received = all_to_all(out[0].transpose(0, 1), self._group).view(ranks, nodes, heads // ranks, dim)
        return received.transpose(0, 1).reshape(1, nodes, heads, dim).transpose(1, 2)

    def _by_heads(self, part: Tensor) -> Tensor:
        sent = part[0].unflatten(0, (self._group.size(), -1)).transpose(1, 2)  # [ranks, nodes, heads, dim]
        return all_to_all(sent, self._group).flatten(0, 1).transpose(0, 1)[None]
