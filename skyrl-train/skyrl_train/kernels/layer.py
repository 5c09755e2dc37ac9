"""Describes a Llama layer to the kernels of layer.h, and calls them."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from skyrl_train.kernels.operations import call, is_bfloat16, packed_sizes

_ADDRESS, _INDEX = ctypes.c_void_p, ctypes.c_longlong


class Projection(NamedTuple):
    panels: Tensor  # from `operations.pack`, with no padding
    bias: Tensor | None = None  # in float32, as all else is
    kept: Sequence[Tensor] = ()  # for each layer that it joins, the rows to which that layer's outputs are copied


class _Linear(ctypes.Structure):
    _fields_ = [
        *((name, _ADDRESS) for name in ("panels", "bias")),
        *((name, _INDEX) for name in ("outputs", "inputs", "bfloat16")),
        ("kept", _ADDRESS * 3),
        *((name, _INDEX * 3) for name in ("widths", "kept_strides")),
    ]

    @classmethod
    def of(cls, projection: Projection) -> "_Linear":
        panels, bias, kept = projection
        (outputs, inputs), widths = packed_sizes(panels), tuple(each.shape[1] for each in kept)
        assert sum(widths) in (0, outputs) and (bias is None or len(bias) == outputs)
        places = tuple(_address(each[0]) for each in kept), widths, tuple(each.stride(0) for each in kept)
        return cls(_address(panels), _address(bias), outputs, inputs, is_bfloat16(panels), *places)


class _Layer(ctypes.Structure):
    _fields_ = [
        *((name, _Linear) for name in ("qkv", "out", "gate_up", "down")),
        *((name, _ADDRESS) for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm")),
        *((name, _INDEX) for name in ("heads", "kv_heads")),
        ("eps", ctypes.c_float),
    ]


class LayerKernels:
    """Takes the projections and the norms' weights in the order of `_Layer`.

    Each call is told the rows among the kept ones that its first tokens go to.
    """

    def __init__(
        self, projections: Sequence[Projection], norms: Sequence[Tensor | None], heads: int, kv_heads: int, eps: float
    ) -> None:
        self._owned = projections, norms  # the structure has only their addresses
        self._layer = layer = _Layer(*map(_Linear.of, projections), *map(_address, norms), heads, kv_heads, eps)
        self._width, self._inner = layer.qkv.inputs, layer.down.inputs
        self._heads = heads + 2 * kv_heads, (dim := layer.qkv.outputs // (heads + 2 * kv_heads))
        sizes = [(each.outputs, each.inputs) for each in (layer.out, layer.gate_up, layer.down)]
        assert sizes == [(self._width, heads * dim), (2 * self._inner, self._width), (self._width, self._inner)]
        assert all(
            norm is None or len(norm) == size for norm, size in zip(norms, [self._width] * 2 + [dim] * 2, strict=True)
        )

    def project(self, hidden: Tensor, cos: Tensor, sin: Tensor, kept: range = range(0)) -> Tensor:
        """The heads of the rotated queries, the rotated keys and the values. The first half of `sin` is negated."""
        rows, width = hidden.shape
        assert width == self._width and cos.numel() == sin.numel() == rows * self._heads[1]
        qkv, given = hidden.new_empty(rows, *self._heads), [each.contiguous() for each in (hidden, cos, sin)]
        call("project", (self._layer, qkv, hidden.new_empty(rows, width), *given), (rows, kept.start, len(kept)))
        return qkv

    def finish_(self, hidden: Tensor, attended: Tensor, kept: range = range(0)) -> None:
        rows, width = hidden.shape
        assert hidden.is_contiguous() and width == self._width and attended.numel() == rows * self._layer.out.inputs
        scratch = hidden.new_empty(rows, width + 3 * self._inner)
        attended = attended.to(hidden.dtype, copy=bool(self._layer.out.bfloat16)).contiguous()  # it is rounded in place
        call("finish", (self._layer, hidden, scratch, attended), (rows, kept.start, len(kept)))


def _address(tensor: Tensor | None) -> int | None:
    assert tensor is None or tensor.is_contiguous()
    return None if tensor is None else tensor.data_ptr()
