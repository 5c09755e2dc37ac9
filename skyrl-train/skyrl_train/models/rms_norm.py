"""An RMSNorm that keeps only its input for the backward pass, and makes half as many passes over memory."""

from typing import Any

import torch
from torch import Tensor, nn


class RmsNorm(nn.Module):
    """Takes the place of the one before attention or an MLP in the Llama and Qwen families, whose input is float32."""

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
