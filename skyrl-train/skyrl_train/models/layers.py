"""Computes two kinds of layer so that they keep less for the backward pass, wherever that is shown to be equal.

The RMSNorm keeps only its input, and makes half as many passes over memory. The gated MLP keeps two of its four wide
activations, and works out the others again. Those four are over half of all that a layer keeps.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from skyrl_train.kernels import operations
from skyrl_train.kernels.proof import takes
from skyrl_train.models.anatomy import blocks
from skyrl_train.models.matmul import FastLinear, Multiply, gradient_for_autograd, linear, product_dtype

type LayerKind = tuple[str, type]  # its name in a block, and its class


@torch.no_grad()
def equal_layers(twin: Any) -> frozenset[LayerKind]:
    """The kinds of layer that compute what ours do, on inputs both tiny and huge."""
    verdicts = [(kind, _is_equal(layer)) for kind, layer in _layers(twin)]
    return frozenset({kind for kind, _ in verdicts} - {kind for kind, equal in verdicts if not equal})


def layers_of(model: Any, kinds: frozenset[LayerKind]) -> list[Any]:
    return [layer for kind, layer in _layers(model) if kind in kinds]


def use_our_layers(model: Any, kinds: frozenset[LayerKind]) -> None:
    for layer in layers_of(model, kinds):
        if (ours := _ours(layer)) is not None:
            layer.forward = types.MethodType(ours, layer)


def _layers(model: Any) -> list[tuple[LayerKind, Any]]:
    return [((name, type(each)), each) for block in blocks(model).values() for name, each in block.named_children()]


def _is_equal(layer: Any) -> bool:
    if (ours := _ours(layer)) is None or len(inspect.signature(layer.forward).parameters) != 1:
        return False
    x = torch.randn(1, 3, next(layer.parameters()).shape[-1]) * torch.tensor([1e-4, 1, 100])[:, None]
    if not isinstance(theirs := layer(x), Tensor) or (found := ours(layer, x)).shape != theirs.shape:
        return False
    return bool(((found - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all())


def _ours(layer: Any) -> Callable[[Any, Tensor], Tensor] | None:
    if hasattr(layer, "variance_epsilon") and [name for name, _ in layer.named_parameters()] == ["weight"]:
        return _rms_norm if layer.weight.dim() == 1 else None
    return _gated_mlp if all(hasattr(layer, f"{name}_proj") for name in ("gate", "up", "down")) else None


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    return _RmsNorm.apply(x.float(), layer.weight.float(), layer.variance_epsilon).to(x.dtype)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale, ctx.eps = None if takes(x, weight) else inverse_rms(x, eps), eps
        ctx.save_for_backward(x, weight, scale)
        return operations.rms_norm(x, weight, eps) if scale is None else (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        if scale is None:
            return *operations.rms_norm_backward(grad, x, weight, ctx.eps), None
        products = grad * x
        grad_weight = scale.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
        along_x = (products @ weight)[..., None] * scale.square() / -x.shape[-1]
        return torch.mul(grad, weight, out=products).addcmul_(x, along_x).mul_(scale), grad_weight, None


def _gated_mlp(layer: Any, x: Tensor) -> Tensor:
    x = x.to(product_dtype(x)) if x.is_cpu and type(layer.gate_proj) is FastLinear else x  # once for both
    gate, up, down = layer.gate_proj(x), layer.up_proj(x), layer.down_proj
    if type(down) is FastLinear and down.bias is None:  # not so under LoRA
        return _GatedDown.apply(gate, up, down.weight, down.multiply)
    return down(F.silu(gate) * up)


class _GatedDown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, multiply: Multiply) -> Tensor:
        ctx.save_for_backward(gate, up, weight, cast := weight.to(gate.dtype))
        return multiply(swiglu(gate, up), cast, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight, cast = ctx.saved_tensors
        grad = grad.flatten(0, -2)
        grad_gate, grad_up, product = _swiglu_backward(linear(grad, cast.T).view(gate.shape), gate, up)
        grad_weight = gradient_for_autograd(weight, grad, product.flatten(0, -2)) if ctx.needs_input_grad[2] else None
        return grad_gate, grad_up, grad_weight, None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, outside autograd."""
    return operations.swiglu(gate, up) if takes(gate, up, or_bfloat16=True) else F.silu(gate).mul_(up)


def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `gate` and `up`, and `swiglu` of them again. It overwrites `grad`."""
    if takes(grad, gate, up, or_bfloat16=True):
        return *operations.swiglu_backward_(grad, gate, up), grad
    activated = F.silu(gate)
    grad_up = activated * grad
    return torch.ops.aten.silu_backward(grad.mul_(up), gate), grad_up, activated.mul_(up)
