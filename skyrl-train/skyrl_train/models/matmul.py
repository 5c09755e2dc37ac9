"""Matrix products by the fastest kernel at hand.

For float32 on x86, torch calls MKL, and also ships oneDNN. MKL is slow for the thin products of decoding, which go to
our own kernel, and on AMD's processors with AVX-512; for wide products on AVX2 it is the faster by a quarter.
Under `torch.backends.mkldnn.flags(enabled=False)`, nothing goes to oneDNN.
"""

import contextlib
import functools
import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skyrl_train.error import first_line
from skyrl_train.kernels import operations
from skyrl_train.kernels.proof import takes

logger = logging.getLogger(__name__)

type Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # takes the input, the weight and the bias

THIN_ROWS = 128  # up to here our kernel beats MKL, which first copies the weight
ADDED_ROWS = 2048  # of a weight's gradient at a time, so that they are added while still in the cache

_IN_PLACE = ContextVar("gradients in place", default=False)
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
    is_thin = x.numel() <= THIN_ROWS * x.shape[-1] and weight.is_contiguous() and not len(weight) % 4
    if weight.is_cpu and is_thin and takes(x, weight):
        y = operations.thin_product(x, weight)
        return y if bias is None else y.add_(bias)
    return _onednn(x, weight, bias) if _AVX512 and _takes_onednn(weight) else F.linear(x, weight, bias)


def weight_gradient(grad: Tensor, x: Tensor, onto: Tensor | None = None) -> Tensor:
    """`grad.T @ x`, which it adds to `onto` if that is given."""
    by_onednn = _AVX512 and _takes_onednn(x)
    if onto is not None and onto.dtype == x.dtype and not by_onednn:
        return onto.addmm_(grad.T, x)
    if onto is not None and x.is_cpu and len(onto) > ADDED_ROWS:
        for start in range(0, len(onto), ADDED_ROWS):
            weight_gradient(grad[:, start : start + ADDED_ROWS].contiguous(), x, onto[start : start + ADDED_ROWS])
        return onto
    if by_onednn:
        # oneDNN copies its first operand if that is transposed, so the narrower one goes there.
        product = _onednn(x.T, grad.T).T if grad.shape[1] > 4 * x.shape[1] else _onednn(grad.T, x.T)
    else:
        product = grad.T @ x
    return product if onto is None else onto.add_(product)


@contextlib.contextmanager
def gradients_in_place(model: Any) -> Iterator[None]:
    """Within it, a backward pass on a CPU adds the large weights' gradients straight to their `grad`.

    Autograd would make a tensor for each, and three for a tied embedding, which leave holes of gigabytes in the heap.
    No hook sees such a gradient, so this is not for a sharded model.
    """
    embedding = model.get_input_embeddings()
    with contextlib.ExitStack() as during:
        during.callback(_IN_PLACE.reset, _IN_PLACE.set(True))
        if type(embedding) is nn.Embedding and held_gradient(embedding.weight) is not None:
            during.callback(setattr, embedding, "sparse", embedding.sparse)
            embedding.sparse = True
        yield


def held_gradient(weight: Tensor) -> Tensor | None:
    """The weight's `grad`, if a backward pass may add to it in place."""
    return weight.grad if _IN_PLACE.get() and weight.is_cpu and weight.is_leaf else None


def gradient_for_autograd(weight: Tensor, grad: Tensor, x: Tensor) -> Tensor | None:
    """The `weight_gradient`, or None if it has been added in place."""
    found = weight_gradient(grad, x, held := held_gradient(weight))
    return found if held is None else None


class PackedLinear:
    """A frozen linear layer with its own copy of the weight, in the layout that the kernel reads."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.bias, self._width = None if bias is None else bias.clone(), len(weight)
        # bfloat16 goes in pairs. oneDNN multiplies it on AMX where there is that, and our kernel does not.
        in_pairs = not weight.shape[1] % 2 and not torch.cpu.get_capabilities().get("amx_bf16")
        self.is_ours = takes(weight, any_width=True, or_bfloat16=in_pairs)
        if self.is_ours:
            self.weight = operations.pack(weight)
        elif _takes_onednn(weight) or (weight.is_cpu and weight.dtype == torch.bfloat16 and _packs_bfloat16()):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
        else:
            self.weight = weight.clone()

    def __call__(self, x: Tensor) -> Tensor:
        if not self.is_ours:
            return (_onednn if self.weight.is_mkldnn else F.linear)(x, self.weight, self.bias)
        y = operations.product(x.flatten(0, -2), self.weight)
        y = y if y.shape[1] == self._width else y[:, : self._width].contiguous()
        return (y if self.bias is None else y.add_(self.bias)).to(x.dtype).view(*x.shape[:-1], self._width)

    def unpacked(self) -> dict[str, Tensor]:
        weight = operations.unpack(self.weight)[: self._width] if self.is_ours else self.weight.to_dense()
        return {"weight": weight} | ({} if self.bias is None else {"bias": self.bias})


def has_bfloat16() -> bool:
    """Whether this processor multiplies in bfloat16 itself. Others emulate that, several times slower than float32."""
    return _X86 and any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


@functools.cache
def _packs_bfloat16() -> bool:
    """Whether oneDNN's packed product in bfloat16 is fast here, and gives what the plain one does."""
    if not has_bfloat16():
        return False
    x, weight = torch.randn(2, 40, 72, generator=torch.Generator().manual_seed(0)).bfloat16()
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
        found, exact = _onednn(x, packed, weight[:, 0].clone()).float(), x.float() @ weight.float().T + weight[:, 0]
        if not (torch.equal(packed.to_dense(), weight) and found.allclose(exact, rtol=0.02, atol=0.1)):
            raise ValueError("it differs from the plain product")
    except Exception as error:
        logger.warning("the sampler's weights are not packed for oneDNN, so it is slower: %s", first_line(error))
        return False
    return True


class FastLinear(nn.Linear):
    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The forward product. `KeptProducts` puts its own in this one's place."""
        return linear(x, weight, bias)

    def forward(self, input: Tensor) -> Tensor:
        if not self.weight.is_cpu or self.weight.dtype != torch.float32:
            return super().forward(input)
        input = input.to(product_dtype(input))
        if torch.is_grad_enabled():
            return _Linear.apply(input, self.weight, self.bias, self.multiply)
        return self.multiply(input, self.weight.to(input.dtype), self.bias)


def product_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matrix product would read `x`: autocast's, or else its own."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


class _Linear(torch.autograd.Function):
    """It casts the weight to the input's type itself, so that the gradient can be added to the weight's in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, multiply: Multiply) -> Tensor:
        ctx.save_for_backward(x, weight, cast := weight.to(x.dtype))
        return multiply(x, cast, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cast = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad = grad.reshape(-1, grad.shape[-1])
        return (
            linear(grad, cast.T).view(x.shape) if needs_x else None,
            gradient_for_autograd(weight, grad, x.reshape(-1, x.shape[-1])) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            None,
        )
