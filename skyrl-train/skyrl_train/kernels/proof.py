"""Tries every kernel against plain torch code, once in a process, and says which tensors the kernels take."""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skyrl_train.error import first_line
from skyrl_train.kernels import operations
from skyrl_train.kernels.build import library_path, variants
from skyrl_train.kernels.layer import LayerKernels, Projection

logger = logging.getLogger(__name__)

SWITCH = "SKYRL_CPU_KERNELS"


def takes(*tensors: Tensor, any_width: bool = False, or_bfloat16: bool = False) -> bool:
    """Whether the kernels work here, and these are plain float32 tensors on the CPU whose rows fill whole panels.

    With `or_bfloat16`, they may all be bfloat16.
    """
    if torch.compiler.is_compiling():
        return False
    dtype = torch.bfloat16 if or_bfloat16 and operations.is_bfloat16(tensors[0]) else torch.float32
    for each in tensors:
        if not (each.is_cpu and each.dtype == dtype and type(each) in (Tensor, nn.Parameter)):
            return False
    return kernels_work() and (any_width or not any(each.shape[-1] % operations.panel_width() for each in tensors))


@functools.cache
def kernels_work() -> bool:
    if os.environ.get(SWITCH) == "0" or operations.variant() not in variants():
        return False
    try:
        if not library_path(operations.variant()).exists():
            raise FileNotFoundError("they were not built from these sources; install skyrl-train again")
        with ThreadPoolExecutor(1) as thread:  # free of the caller's autograd, autocast and dispatch modes
            thread.submit(_prove).result()
    except Exception as error:
        logger.warning("the compiled CPU kernels are not used, so this is slower: %s", first_line(error))
        return False
    return True


def _prove() -> None:
    for name, found, expected in _trials():
        for ours, plain in zip(found, expected, strict=True):
            if not (gap := float((ours - plain.detach()).abs().max())) <= 1e-4:
                raise ValueError(f"{name} differs from the plain path by {gap:.2g}")


def _trials() -> Iterator[tuple[str, Sequence[Tensor], Sequence[Tensor]]]:
    """Each kernel's name, its results and the plain ones."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    x, other, grad, weight = random(13, 64), random(13, 64), random(13, 64), random(64)
    yield "product", [operations.product(x, operations.pack(other))[:, :13]], [x @ other.T]
    halved = x.bfloat16(), other.bfloat16()
    exact = halved[0].float() @ halved[1].float().T
    yield "product in bfloat16", [operations.product(halved[0], operations.pack(halved[1]))[:, :13]], [exact]
    yield "thin_product", [operations.thin_product(x, other[:12])], [x @ other[:12].T]

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, [64], weight, 0.1)

    found: Sequence[Tensor] = (operations.rms_norm(x, weight, 0.1), *operations.rms_norm_backward(grad, x, weight, 0.1))
    yield "rms_norm", found, _with_gradients(norm, grad, x, weight)

    plain = _with_gradients(lambda gate, up: F.silu(gate) * up, grad, x, other)
    grads = operations.swiglu_backward_(again := grad.clone(), x, other)
    yield "swiglu", (again, operations.swiglu(x, other), *grads), (plain[0], *plain)
    given = [each.bfloat16() for each in (grad, x, other)]
    wide = [each.float() for each in given]
    found, plain = (
        (operations.swiglu(*each[1:]), *operations.swiglu_backward_(*each), each[0]) for each in (given, wide)
    )
    excess = [((a - b).abs() - b.abs() / 2**8).relu() for a, b in zip(found, plain, strict=True)]
    yield "swiglu in bfloat16", excess, [torch.zeros(())] * len(excess)  # over what rounding explains

    matrices = [random(shape) / 8 for shape in ((256, 64), (64, 128), (192, 64), (64, 96))]
    projections = [Projection(operations.pack(matrix)) for matrix in matrices]
    layer = LayerKernels(projections, [weight, weight, weight, weight], heads=2, kv_heads=1, eps=0.1)
    heads = (norm(x, weight) @ matrices[0].T).view(13, 4, 64)
    normed = norm(heads[:, :3], weight)
    heads[:, :3] = normed * other[:, None] + normed.roll(32, -1) * grad[:, None]
    yield "project", [layer.project(x, other, grad)], [heads]

    layer.finish_(finished := x.clone(), attended := random(13, 128))
    gate, up = (norm(hidden := x + attended @ matrices[1].T, weight) @ matrices[2].T).chunk(2, 1)
    yield "finish", [finished], [hidden + (F.silu(gate) * up) @ matrices[3].T]

    totals, entropy = operations.softmax_(probs := x.clone()), -(x.softmax(-1) * x.log_softmax(-1)).sum(-1)
    yield "softmax", (probs, *totals), (x.softmax(-1), x.amax(-1), x.logsumexp(-1) - x.amax(-1), entropy)

    runs, nodes = torch.tensor([[0, 60, 90], [60, 61, 61], [61, 90, 90], [90, 95, 95]]), torch.arange(95)
    ends = runs[:, 2].repeat_interleave(runs[:, 1] - runs[:, 0])
    sees = (nodes <= nodes[:, None]) & (nodes[:, None] < ends)

    def scores(query: Tensor, key: Tensor) -> Tensor:
        return (query.transpose(0, 1) @ key.repeat_interleave(3, 0).mT / 8).masked_fill(~sees, -torch.inf)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (scores(query, key).softmax(-1) @ value.repeat_interleave(3, 0)).transpose(0, 1)

    grad, query, key, value = random(95, 6, 64), random(95, 6, 64), *random(2, 2, 95, 64).bfloat16().float()
    out, lse = operations.tree_attention(query, key, value, runs, 1 / 8)
    found = out, *operations.tree_attention_backward(grad, out, lse, query, key, value, runs, 1 / 8)
    yield "tree_attention", found, _with_gradients(attend, grad, query, key, value)

    cache, bounds = torch.stack([key, value]).permute(2, 0, 1, 3).contiguous(), F.pad(sees.sum(1).cumsum(0), (1, 0))
    for stored in (cache, cache.bfloat16()):
        found = operations.decode_attention(query, stored, sees.nonzero()[:, 1].contiguous(), bounds)
        yield "decode_attention", found, (attend(query, key, value), scores(query, key).logsumexp(-1).T)


def _with_gradients(function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    leaves = [each.clone().requires_grad_() for each in inputs]
    return (result := function(*leaves)), *torch.autograd.grad(result, leaves, grad)
