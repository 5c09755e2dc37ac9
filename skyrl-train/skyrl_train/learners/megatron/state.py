"""A Megatron-Core model's weights and optimizer state, as whole tensors under their names in transformers."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skyrl_train.checkpoints.tensors import Part, frozen_digest
from skyrl_train.learners.megatron.conversion import EMBEDDING, HEAD, Block, Region
from skyrl_train.learners.megatron.optimizer import ShardedAdamW
from skyrl_train.models.lora import base_name
from skyrl_train.models.ranks import Ranks


@dataclass(frozen=True)
class _Held:
    """What this rank has of a region of a tensor. The optimizer's shards are flat, and may end within a row."""

    region: Region
    span: slice  # of the region, when flat
    parts: dict[Part, Tensor]  # flat and live
    speaks: bool  # of the ranks that have the same, one does


class MegatronState:
    """A `TrainingState`. With an optimizer, the weights that it reads and writes are the float32 masters."""

    def __init__(
        self, stock: Any, blocks: dict[nn.Parameter, list[Block]], optimizer: ShardedAdamW | None, groups: Any
    ) -> None:
        self._optimizer, self._ranks = optimizer, Ranks.world()
        self._device = next(iter(blocks)).device
        self.shapes = {name: weight.shape for name, weight in stock.named_parameters() if weight.requires_grad}
        self._all_shapes = {base_name(name): weight.shape for name, weight in stock.named_parameters()}
        self._held: dict[str, list[_Held]] = defaultdict(list)
        for parameter, span, parts in optimizer.shards() if optimizer else ():
            self._hold(parameter, blocks[parameter], span, parts, _is_original(parameter, groups))
        for parameter in (each for each in blocks if optimizer is None or not each.requires_grad):
            replicas = groups.dp_cp if getattr(parameter, "allreduce", True) else groups.expt_dp
            speaks = _is_original(parameter, groups) and replicas.rank() == 0
            whole: dict[Part, Tensor] = {"weight": parameter.detach().view(-1)}
            self._hold(parameter, blocks[parameter], slice(0, parameter.numel()), whole, speaks)

    @property
    def steps(self) -> int:
        return self._optimizer.steps if self._optimizer else 0

    @functools.cached_property
    def frozen(self) -> str:
        return frozen_digest(self.read(name) for name in self._all_shapes if name not in self.shapes)

    def read(self, name: str, part: Part = "weight") -> Tensor:
        """A collective. Each number comes from one rank, and is zero on the others."""
        name = EMBEDDING if name == HEAD and name not in self._all_shapes else base_name(name)
        whole = torch.zeros(self._all_shapes[name], device=self._device)
        for held in self._held[name]:
            if held.speaks:
                region = whole[held.region]
                flat = region.new_zeros(region.numel())
                flat[held.span] = held.parts[part]
                region.copy_(flat.view(region.shape))
        return self._ranks.sum(whole)

    def write(self, name: str, part: Part, whole: Tensor) -> None:
        self.fill(name, part, whole.__getitem__)

    def fill(self, name: str, part: Part, read: Callable[[Region], Tensor]) -> None:
        """Asks `read` only for the regions that this rank has some of. `spread` must follow."""
        for held in self._held[name]:
            values = read(held.region).flatten()[held.span]
            held.parts[part].copy_(values)
            rounded = held.parts[part].dtype not in (torch.float32, values.dtype)
            if rounded and held.speaks and name not in self.shapes:  # an adapter is merged into the stored base
                held.parts[part] = values.clone()

    def spread(self) -> None:
        if self._optimizer:
            self._optimizer.spread()

    def restart_optimizer(self, steps: int) -> None:
        assert self._optimizer is not None
        self._optimizer.restart(steps)

    def _hold(
        self, parameter: nn.Parameter, blocks: list[Block], span: slice, parts: dict[Part, Tensor], speaks: bool
    ) -> None:
        for block, inside, own in _overlaps(parameter, blocks, span):
            views = {part: flat.detach()[own] for part, flat in parts.items()}
            self._held[block.name].append(_Held(block.region, inside, views, speaks))


def _overlaps(parameter: nn.Parameter, blocks: list[Block], span: slice) -> Iterator[tuple[Block, slice, slice]]:
    """What each block has in common with a span of the flat parameter, counted from the start of either."""
    for block in blocks:
        first, last = (row * parameter[0].numel() for row in block.rows.indices(len(parameter))[:2])
        start, stop = max(first, span.start), min(last, span.stop)
        if start < stop:
            yield block, slice(start - first, stop - first), slice(start - span.start, stop - span.start)


def _is_original(parameter: nn.Parameter, groups: Any) -> bool:
    """Not a later tensor-parallel rank's copy of a whole parameter, nor the last stage's of a tied embedding."""
    split = getattr(parameter, "tensor_model_parallel", False)
    return (split or groups.tp.rank() == 0) and not getattr(parameter, "shared", False)
