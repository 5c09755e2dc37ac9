"""Collectives along a tensor's first dimension, with their gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

type _Collective = Callable[[Tensor, dist.ProcessGroup], Tensor]


def all_gather(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _Exchange.apply(part, group, _all_gather, _reduce_scatter)


def reduce_scatter(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _Exchange.apply(whole, group, _reduce_scatter, _all_gather)


def all_to_all(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _Exchange.apply(parts, group, _all_to_all, _all_to_all)


def _all_gather(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = part.new_empty(len(part) * group.size(), *part.shape[1:])
    dist.all_gather_into_tensor(whole, part, group)
    return whole


def _reduce_scatter(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    part = whole.new_empty(len(whole) // group.size(), *whole.shape[1:])
    dist.reduce_scatter_tensor(part, whole, group=group)
    return part


def _all_to_all(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    return received


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup, there: _Collective, back: _Collective) -> Tensor:
        ctx.group, ctx.back = group, back
        return there(tensor.contiguous(), group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad.contiguous(), ctx.group), None, None, None
