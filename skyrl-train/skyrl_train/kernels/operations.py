"""Calls the compiled kernels on tensors, outside autograd. The headers beside this file say what each computes.

A kernel trusts its addresses, so every shape is settled here. Ask `proof.takes` before calling one.
"""

import ctypes
import functools
import math
import platform
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from skyrl_train.kernels.build import library_path

type Heads = Float[Tensor, "nodes heads dim"]
type Panels = Float[Tensor, "panels words width numbers"]  # a word of four bytes holds one number, or two in bfloat16


def variant() -> str:
    if platform.machine() in ("aarch64", "arm64"):
        return "NEON"
    vectors = torch.backends.cpu.get_cpu_capability()
    return "avx512_bf16" if vectors == "AVX512" and torch.cpu.get_capabilities().get("avx512_bf16") else vectors


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(library_path(variant())))
    loaded.use_threads(ctypes.CDLL(torch._C.__file__).torch_parallel_for)
    return loaded


@functools.cache
def panel_width() -> int:
    """The floats in two of the processor's vectors. Most widths must be a multiple of it."""
    return library().panel_width()


def call(name: str, data: Sequence[Tensor | ctypes.Structure], sizes: Sequence[int], *numbers: float) -> None:
    addresses = [ctypes.c_void_p(each.data_ptr()) if isinstance(each, Tensor) else ctypes.byref(each) for each in data]
    getattr(library(), name)(*addresses, *map(ctypes.c_longlong, sizes), *map(ctypes.c_float, numbers))


def _new(like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


def _rows(x: Tensor) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


def is_bfloat16(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16


def pack(weight: Float[Tensor, "n k"]) -> Panels:
    """A copy of a weight, in the order in which `product` reads it. Rows of zeros fill the last panel."""
    padded = F.pad(weight, (0, 0, 0, missing)) if (missing := -len(weight) % panel_width()) else weight
    words = padded.contiguous().view(torch.int32).unflatten(0, (-1, panel_width()))
    return words.mT.clone(memory_format=torch.contiguous_format)[..., None].view(weight.dtype)


def unpack(panels: Panels) -> Float[Tensor, "n k"]:
    return panels.transpose(1, 2).flatten(2).flatten(0, 1)


def packed_sizes(panels: Panels) -> tuple[int, int]:
    """The outputs, with their padding, and the inputs."""
    return len(panels) * panels.shape[2], panels.shape[1] * panels.shape[3]


def product(x: Float[Tensor, "m k"], panels: Panels) -> Float[Tensor, "m n"]:
    """It sums in float32, and returns that."""
    n, k = packed_sizes(panels)
    assert x.shape[1:] == (k,) and x.dtype == panels.dtype
    y = x.new_empty(len(x), n, dtype=torch.float32)
    if len(x):
        call("product", (y, x.contiguous(), panels), (len(x), n, k, panels.shape[1], is_bfloat16(x)))
    return y


def thin_product(x: Float[Tensor, "... k"], weight: Float[Tensor, "n k"]) -> Float[Tensor, "... n"]:
    assert x.shape[-1] == weight.shape[1] and weight.is_contiguous() and not len(weight) % 4
    y = x.new_empty(*x.shape[:-1], len(weight))
    if y.numel():
        call("thin_product", (y, x.contiguous(), weight), (*_rows(y), x.shape[-1]))
    return y


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    assert weight.shape == x.shape[-1:]
    call("rms_norm", (y := _new(x), x.contiguous(), weight.contiguous()), _rows(x), eps)
    return y


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of `weight`."""
    grad_x, grad_weights = _new(x), x.new_zeros(parts := 4 * torch.get_num_threads(), len(weight))
    given = [each.contiguous() for each in (grad, x, weight)]
    call("rms_norm_backward", (grad_x, grad_weights, *given), (*_rows(x), parts), eps)
    return grad_x, grad_weights.sum(0)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. The two may be the halves of one matrix."""
    assert gate.shape == up.shape and gate.dtype == up.dtype
    if not (gate.dim() == 2 and gate.stride() == up.stride() and gate.stride(1) == 1):
        gate, up = gate.contiguous(), up.contiguous()
    stride = gate.stride(0) if gate.dim() == 2 else gate.shape[-1]
    call("swiglu", (y := _new(gate), gate, up), (*_rows(gate), stride, is_bfloat16(gate)))
    return y


def swiglu_backward_(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and of `up`. It overwrites `grad` with `swiglu(gate, up)`."""
    assert grad.is_contiguous() and grad.numel() == gate.numel() and grad.dtype == gate.dtype == up.dtype
    grads = _new(gate), _new(up)
    call("swiglu_backward", (*grads, grad, gate.contiguous(), up.contiguous()), (grad.numel(), is_bfloat16(grad)))
    return grads


def softmax_(logits: Float[Tensor, "rows vocabulary"]) -> tuple[Tensor, ...]:
    """Makes probabilities in place. Returns each row's largest logit, the rest of its log-sum-exp, and its entropy."""
    assert logits.is_contiguous()
    totals = logits.new_empty(3, len(logits)).unbind()
    call("softmax", (logits, *totals), logits.shape)
    return totals


def decode_attention(
    query: Heads, cache: Tensor, slots: Int64[Tensor, " slots"], bounds: Int64[Tensor, " rows+1"]
) -> tuple[Heads, Float[Tensor, "nodes heads"]]:
    """The attention of each row to `slots[bounds[row] : bounds[row + 1]]` of a layer's cache, and its log-sum-exp."""
    (rows, heads, dim), kv_heads = query.shape, cache.shape[2]
    assert cache.is_contiguous() and cache.shape[3] == dim and len(bounds) == rows + 1
    out, lse = _new(query), query.new_empty(rows, heads)
    together = kv_heads if rows >= 4 * torch.get_num_threads() else 1
    sizes = rows, heads, kv_heads, dim, together, is_bfloat16(cache)
    call("decode_attention", (out, lse, query.contiguous(), cache, slots, bounds), sizes)
    return out, lse


def tree_attention(
    query: Heads, key: Tensor, value: Tensor, runs: Int64[Tensor, "runs 3"], scale: float
) -> tuple[Heads, Float[Tensor, "nodes heads"]]:
    """The attention and its log-sum-exp. Keys and values are [kv_heads, nodes, dim]."""
    out, lse = _new(query), query.new_empty(query.shape[:2])
    given = [each.contiguous() for each in (query, key, value, runs)]
    call("tree_attention", (out, lse, *given), _tree_sizes(query, key, value, runs), scale)
    return out, lse


def tree_attention_backward(
    grad: Heads, out: Heads, lse: Tensor, query: Heads, key: Tensor, value: Tensor, runs: Tensor, scale: float
) -> tuple[Heads, Tensor, Tensor]:
    """The gradients of the queries, the keys and the values."""
    parts = torch.get_num_threads() // math.gcd(torch.get_num_threads(), len(key))  # so the jobs divide evenly
    grad_query, (grad_keys, grad_values) = _new(query), key.new_zeros(2, parts, *key.shape)
    given = [each.contiguous() for each in (grad, out, lse, query, key, value, runs)]
    sizes = *_tree_sizes(query, key, value, runs), parts
    call("tree_attention_backward", (grad_query, grad_keys, grad_values, *given), sizes, scale)
    return grad_query, grad_keys.sum(0), grad_values.sum(0)


def _tree_sizes(query: Heads, key: Tensor, value: Tensor, runs: Tensor) -> tuple[int, ...]:
    nodes, heads, dim = query.shape
    assert key.shape == value.shape == (len(key), nodes, dim) and not heads % len(key) and runs[-1, 1] == nodes
    return len(runs), nodes, heads, len(key), dim
