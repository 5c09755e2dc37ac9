"""Lets bitsandbytes keep a 4-bit weight on the pretend device. Its operators then run as their CPU kernels."""

import bitsandbytes
import torch
from bitsandbytes.nn import Params4bit as RealWeight

from pretend_cuda.tensor import CudaTensor


class Params4bit(RealWeight, CudaTensor):
    """peft knows it by this name."""

    __torch_function__ = CudaTensor.__torch_function__
    __repr__ = CudaTensor.__repr__


def install(monkeypatch):
    """A `Params4bit` takes over a tensor's storage and later swaps it, and a pretend tensor has none of its own."""
    make = torch.Tensor._make_subclass

    def make_subclass(kind, data, *args):
        if kind is RealWeight and data.is_cuda:
            return CudaTensor.__new__(Params4bit, data.held)
        return make(kind, data, *args)

    def quantize(weight, device):
        keys = {name: getattr(weight, name) for name in ("blocksize", "compress_statistics", "quant_type")}
        packed, state = bitsandbytes.functional.quantize_4bit(weight.data.to(device), **keys)
        return RealWeight(packed, quant_state=state, bnb_quantized=True, **keys)

    monkeypatch.setattr(torch.Tensor, "_make_subclass", staticmethod(make_subclass))
    monkeypatch.setattr(RealWeight, "_quantize", quantize)
