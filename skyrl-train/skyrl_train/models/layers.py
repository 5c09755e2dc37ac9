"""Replaces two of transformers' layers with ones that keep less for the backward pass.

The RMSNorm keeps only its input, and makes half as many passes over memory. The gated MLP keeps two of its four wide
activations, and works out the others again. Those four are over half of all that a layer keeps.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skyrl_train.models.matmul import FastLinear, linear, weight_gradient


class RmsNorm(nn.Module):
    """An RMSNorm that keeps less for the backward pass.

    It replaces the one before attention or an MLP in the Llama and Qwen families, whose input is float32.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self._eps = stock.weight, stock.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return _RmsNorm.apply(x.float(), self.weight.float(), self._eps).to(x.dtype)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = inverse_rms(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        products = grad * x
        grad_weight = scale.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
        along_x = (products @ weight)[..., None] * scale.square() / -x.shape[-1]
        return torch.mul(grad, weight, out=products).addcmul_(x, along_x).mul_(scale), grad_weight, None


class GatedMlp(nn.Module):
    """A gated MLP that keeps less for the backward pass.

    It replaces the MLP of the Llama and Qwen families, when its activation is SiLU.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = stock.gate_proj, stock.up_proj, stock.down_proj

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.gate_proj(x), self.up_proj(x), self.down_proj
        if type(down) is FastLinear and down.bias is None:  # not so under LoRA
            return _GatedDown.apply(gate, up, down.weight.to(gate.dtype))
        return down(F.silu(gate) * up)


class _GatedDown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return linear(F.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        activated, grad = F.silu(gate), grad.flatten(0, -2)
        grad_weight = weight_gradient(grad, (activated * up).flatten(0, -2)) if ctx.needs_input_grad[2] else None
        grad_product = linear(grad, weight.T).view(gate.shape)
        grad_up = activated.mul_(grad_product)
        return torch.ops.aten.silu_backward(grad_product.mul_(up), gate), grad_up, grad_weight
