"""Matrix products by the fastest kernel at hand.

For float32 on x86, torch calls MKL, and also ships oneDNN. MKL is slow for the thin products of decoding, and on AMD's
processors with AVX-512; for wide products on AVX2 it is the faster by a quarter. Everything else takes the plain path,
and so does all under `torch.backends.mkldnn.flags(enabled=False)`.
"""

import os
import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_X86 = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def bound_kernel_caches() -> None:
    """Limits oneDNN's kernel caches, to keep the heap small.

    Call it before the first product. oneDNN keeps a kernel for each of 1,024 shapes, and our shapes never repeat.

    Those small, lasting allocations land between freed tensors, and the heap grows by gigabytes. One step needs few.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # oneDNN's cache, and torch's over it
        os.environ.setdefault(variable, "32")


def _takes_onednn(weight: Tensor) -> bool:
    return _X86 and weight.is_cpu and weight.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T`, outside autograd."""
    return _onednn(x, weight, bias) if _AVX512 and _takes_onednn(weight) else F.linear(x, weight, bias)


def weight_gradient(grad: Tensor, x: Tensor, onto: Tensor | None = None) -> Tensor:
    """`grad.T @ x`, which it adds to `onto` if that is given."""
    if _AVX512 and _takes_onednn(x):
        # oneDNN copies its first operand if that is transposed, so the narrower one goes there.
        product = _onednn(x.T, grad.T).T if grad.shape[1] > 4 * x.shape[1] else _onednn(grad.T, x.T)
    elif onto is not None and onto.dtype == x.dtype:
        return onto.addmm_(grad.T, x)
    else:
        product = grad.T @ x
    return product if onto is None else onto.add_(product)


class PackedLinear:
    """A frozen linear layer with its own copy of the weight, in the layout that the kernel reads."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._packed = _takes_onednn(weight)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32) if self._packed else weight.clone()
        self._bias = None if bias is None else bias.clone()

    def __call__(self, x: Tensor) -> Tensor:
        return _onednn(x, self._weight, self._bias) if self._packed else F.linear(x, self._weight, self._bias)

    def unpacked(self) -> dict[str, Tensor]:
        weight = self._weight.to_dense() if self._packed else self._weight
        return {"weight": weight} | ({} if self._bias is None else {"bias": self._bias})


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if _takes_onednn(self.weight) and not torch.is_autocast_enabled("cpu"):
            return (_Linear.apply if torch.is_grad_enabled() else linear)(input, self.weight, self.bias)
        return super().forward(input)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad = grad.reshape(-1, grad.shape[-1])
        return (
            linear(grad, weight.T).view(x.shape) if needs_x else None,
            weight_gradient(grad, x.reshape(-1, x.shape[-1])) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )
