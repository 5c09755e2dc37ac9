"""The experts of the fused decoder's MoE layers: one product for each expert, or on a GPU one for them all."""

import functools
import logging
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from skyrl_train.error import first_line

logger = logging.getLogger(__name__)

type Hidden = Float[Tensor, "tokens hidden"]
type Routes = Int64[Tensor, "tokens top_k"]
type Shares = Float[Tensor, "tokens top_k"]


def each_expert(experts: Sequence[Callable[[Hidden], Hidden]], x: Hidden, routes: Routes, shares: Shares) -> Hidden:
    order = routes.flatten().argsort(stable=True)
    loads = routes.flatten().bincount(minlength=len(experts)).tolist()
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, picks in zip(experts, order.split(loads), strict=True):
        if len(picks):
            rows = picks // routes.shape[1]
            out.index_add_(0, rows, expert(x[rows]) * shares.flatten()[picks, None])
    return out


def all_experts(
    gate_up: Float[Tensor, "experts twice_width hidden"],
    down: Float[Tensor, "experts hidden width"],
    activation: Callable[[Tensor], Tensor],
    x: Hidden,
    routes: Routes,
    shares: Shares,
) -> Hidden:
    """The same, by grouped products. The host never learns how many tokens an expert has."""
    experts, order = routes.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    rows = F.pad(order // routes.shape[1], (0, 1))  # grouped_mm wants a row after the last group
    gate, up = F.grouped_mm(x.index_select(0, rows), gate_up.mT, offs=ends).chunk(2, dim=-1)
    outs = F.grouped_mm(activation(gate) * up, down.mT, offs=ends).index_select(0, order.argsort())
    return (outs.unflatten(0, routes.shape) * shares[..., None]).sum(1)


def groups_on_device(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch has a grouped kernel here. Elsewhere its `grouped_mm` is a loop that waits for the host."""
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


@functools.cache
def grouping_works(device: torch.device, dtype: torch.dtype, hidden: int, width: int) -> bool:
    """Tries `all_experts` against `each_expert`, with one expert that gets no token."""
    if not groups_on_device(device, dtype) or hidden % 8 or width % 8:  # the kernel's rows are aligned to 16 bytes
        return False
    random = torch.Generator().manual_seed(0)
    gate_up, down, x, shares = (
        (torch.randn(shape, generator=random) * shape[-1] ** power).to(device, dtype)
        for shape, power in (((4, 2 * width, hidden), -0.5), ((4, hidden, width), -0.5), ((3, hidden), 0), ((3, 2), 0))
    )

    def expert(index: int, x: Hidden) -> Hidden:
        gate, up = F.linear(x, gate_up[index]).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * up, down[index])

    given = x, torch.tensor([[3, 0], [0, 2], [3, 2]], device=device), shares.float()
    try:
        plain = each_expert([functools.partial(expert, index) for index in range(4)], *given)
        gap = float((all_experts(gate_up, down, F.silu, *given) - plain).norm() / plain.norm())
        if not gap <= 0.02:
            raise ValueError(f"they differ from the plain path by {gap:.1%}")
    except Exception as error:
        logger.warning("grouped products do not work here, so the experts run one by one: %s", first_line(error))
        return False
    return True
