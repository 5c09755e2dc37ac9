"""Compiles a GPU learner's norms, rotation and gated activation, so that each makes one pass over memory.

No module is compiled, only six pure functions of tensors: each operation and its gradient. So the compiler never meets
an adapter, a hook, a collective or a tree, and has nothing to compile again when the number of tokens changes. What is
kept for the backward pass is decided here, and is the same whether a function runs compiled or not.

It is proved in two steps. `choose_way` compares the uncompiled functions with stock transformers on the model's twin,
and `Compiler` compares each compiled function with the uncompiled one on the device.
"""

import contextlib
import functools
import inspect
import logging
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skyrl_train.error import first_line
from skyrl_train.models.anatomy import blocks
from skyrl_train.models.calls import replaced_forward
from skyrl_train.models.matmul import FastLinear, product_dtype

logger = logging.getLogger(__name__)

DEVICE_TYPE = "cuda"
# The compiler tunes a kernel for the first size that it sees, which is the proof's. So that is near a real one.
PROOF_NUMBERS, PROOF_ROWS = 2**23, 2**15
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2**-6}  # of each number, relative to it and to the typical one
ROTATION = "apply_rotary_pos_emb"  # the function that transformers' attention modules call

type Form = Literal["norm", "norm_for_products", "mlp", "attention"]
type FusedKind = tuple[str, type, Form]  # a layer's name in a block, its class, and what ours computes in its place
type Outputs = tuple[Tensor | None, ...]
type Run = Callable[..., Any]  # takes one of the six functions, and its arguments


def can_compile(device_type: str) -> bool:
    """Whether layers are compiled on such a device. Both of torch's own switches turn it off."""
    if device_type != DEVICE_TYPE:
        return False
    return not torch._dynamo.config.disable and os.environ.get("TORCHDYNAMO_DISABLE") != "1"


def uncompiled(function: Callable[..., Outputs], *args: Any) -> Outputs:
    return function(*args)


class Compiler:
    """Runs a function compiled, once that has been shown to be right for its arguments' widths and types.

    The first dimension of any argument but a vector counts rows, and may vary. After any failure it compiles no more.
    """

    def __init__(self) -> None:
        self.works = True
        self._proved: dict[tuple[Any, ...], Callable[..., Outputs]] = {}

    def __call__(self, function: Callable[..., Outputs], *args: Any) -> Outputs:
        # Whatever the compiler would make a new version for is made the same in every call.
        with torch.autocast(args[0].device.type, torch.bfloat16, enabled=False, cache_enabled=False):
            if self.works and len(args[0]) > 1:  # it takes sizes of 0 and 1 for constants
                args = tuple(_dense(each) if isinstance(each, Tensor) else each for each in args)
                try:
                    with torch._dynamo.config.patch(recompile_limit=64):  # for all the models in a process
                        return self._compiled_for(function, args)(*args)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    self.works, cause = False, first_line(getattr(error, "inner_exception", error))
                    logger.warning("the learner's layers run uncompiled, which is slower: %s", cause)
            return function(*args)

    def _compiled_for(self, function: Callable[..., Outputs], args: tuple[Any, ...]) -> Callable[..., Outputs]:
        key = (
            function,
            *((each.device, each.dtype, _row(each)) if isinstance(each, Tensor) else each for each in args),
        )
        if key not in self._proved:
            # Whether reductions along rows and along columns are joined would depend on the number of rows.
            options: dict[str, Any] = {"triton.mix_order_reduction": False}
            compiled = torch.compile(function, dynamic=False, fullgraph=True, options=options)
            _prove(compiled, function, args)
            self._proved[key] = compiled
        return self._proved[key]


COMPILER = Compiler()


def _row(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape[1:] if tensor.dim() > 1 else tensor.shape)


def _dense(tensor: Tensor) -> Tensor:
    """A plain tensor with the usual strides, even along a size of 1, and with its number of rows marked as free."""
    if hasattr(tensor, "trigger_wait"):  # under tensor parallelism, the result of a collective that may still run
        tensor = tensor.trigger_wait()
    tensor = tensor.contiguous().view(-1).view(tensor.shape).detach()
    if tensor.dim() > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def _prove(compiled: Callable[..., Outputs], function: Callable[..., Outputs], args: tuple[Any, ...]) -> None:
    """Raises unless the two agree, on many rows and on few. The inputs are random, since a real gradient may be 0."""
    random = torch.Generator().manual_seed(0)

    def like(real: Tensor, rows: int) -> Tensor:
        shape = (rows, *real.shape[1:]) if real.dim() > 1 else real.shape
        return _dense(torch.randn(shape, generator=random).to(real.device, real.dtype))

    for rows in (min(PROOF_NUMBERS // args[0][0].numel(), PROOF_ROWS) + 3, 5):
        inputs = [like(each, rows) if isinstance(each, Tensor) else each for each in args]
        for found, expected in zip(compiled(*inputs), function(*inputs), strict=True):
            if not _agree(found, expected):
                raise ArithmeticError(f"compiled, {function.__name__.strip('_')} gives other values on this device")


def _agree(found: Tensor | None, expected: Tensor | None) -> bool:
    if found is None or expected is None:
        return found is expected
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    sizes = expected.float().abs()
    return bool(((found.float() - expected).abs() <= TOLERANCES[expected.dtype] * (sizes + sizes.mean())).all())


def _rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Outputs:
    x = x.float()
    return ((x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()).to(dtype),)


def _rms_norm_gradient(grad: Tensor, x: Tensor, weight: Tensor, eps: float, trains: bool) -> Outputs:
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    normed, weighted = x.float() * scale, grad.float() * weight.float()
    grad_x = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * scale
    return grad_x.to(x.dtype), (grad.float() * normed).sum(0).to(weight.dtype) if trains else None


def _gating(gate: Tensor, up: Tensor) -> Outputs:
    return ((F.silu(gate.float()) * up.float()).to(gate.dtype),)


def _gating_gradient(grad: Tensor, gate: Tensor, up: Tensor, with_product: bool) -> Outputs:
    share = gate.float().sigmoid()
    activated = gate.float() * share
    grad_gate = grad.float() * up.float() * (share + activated * (1 - share))
    product = (activated * up.float()).to(gate.dtype) if with_product else None
    return grad_gate.to(gate.dtype), (grad.float() * activated).to(up.dtype), product


def _rotation(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Outputs:
    """Of rows x heads x size, by rows x 1 x size."""
    return tuple((x.float() * cos + _quarter_turn(x.float()) * sin).to(x.dtype) for x in (query, key))


def _rotation_gradient(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Outputs:
    return tuple((grad.float() * cos - _quarter_turn(grad.float() * sin)).to(grad.dtype) for grad in (query, key))


def _quarter_turn(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.run, ctx.eps = run, eps
        return run(_rms_norm, x, weight, eps, dtype)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Outputs:
        return (
            None,
            *ctx.run(_rms_norm_gradient, grad, *ctx.saved_tensors, ctx.eps, ctx.needs_input_grad[2]),
            None,
            None,
        )


class _Gate(torch.autograd.Function):
    """With the `weight` of the projection that follows, it applies that too, and so need not keep its input."""

    @staticmethod
    def forward(ctx: Any, run: Run, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.run, [product] = run, run(_gating, gate, up)
        return product if weight is None else F.linear(product, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Outputs:
        gate, up, weight = ctx.saved_tensors
        trains = weight is not None and ctx.needs_input_grad[3]
        *grads, product = ctx.run(_gating_gradient, grad if weight is None else grad @ weight, gate, up, trains)
        return None, *grads, grad.T @ product if trains else None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Outputs:
        ctx.save_for_backward(cos, sin)
        ctx.run = run
        return run(_rotation, query, key, cos, sin)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Outputs:
        return None, *ctx.run(_rotation_gradient, *grads, *ctx.saved_tensors), None, None


def _norm(run: Run, layer: Any, for_products: bool, x: Tensor) -> Tensor:
    """If only matrix products read the result, it is made in autocast's type, to which each would cast it."""
    dtype = product_dtype(x) if for_products else x.dtype
    return _Norm.apply(run, x.flatten(0, -2), layer.weight, layer.variance_epsilon, dtype).view(x.shape)


def _mlp(run: Run, layer: Any, x: Tensor) -> Tensor:
    gate, up, down = layer.gate_proj(x), layer.up_proj(x), layer.down_proj
    bare = type(down) is FastLinear and down.bias is None  # not so under LoRA or tensor parallelism
    out = _Gate.apply(run, gate.flatten(0, -2), up.flatten(0, -2), down.weight.to(gate.dtype) if bare else None)
    out = out.unflatten(0, gate.shape[:-1])
    return out if bare else down(out)


def _rotate(run: Run, theirs: Any, *args: Any, **keywords: Any) -> Any:
    """Takes the usual call, which turns whole heads, and leaves any other to the model's own function."""
    if keywords or [getattr(each, "ndim", 0) for each in args] != [4, 4, 3, 3]:
        return theirs(*args, **keywords)
    query, key, cos, sin = args
    batch, _, tokens, size = query.shape
    whole = key.shape[2:] == cos.shape[1:] == sin.shape[1:] == (tokens, size) and len(key) == batch
    if not whole or cos.requires_grad or sin.requires_grad:
        return theirs(*args)
    heads = (part.transpose(1, 2).flatten(0, 1) for part in (query, key))
    angles = (part.expand(batch, -1, -1).reshape(-1, 1, size) for part in (cos, sin))
    return tuple(part.unflatten(0, (batch, tokens)).transpose(1, 2) for part in _Rotate.apply(run, *heads, *angles))


def _attention(run: Run, layer: Any) -> Callable[..., Any]:
    """The layer's own code, in which the name of the rotation means ours. Other models in the process keep theirs."""
    own = inspect.unwrap(type(layer).forward)
    names = own.__globals__ | {ROTATION: functools.partial(_rotate, run, own.__globals__[ROTATION])}
    forward = types.FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return types.MethodType(forward, layer)


def _forward(run: Run, layer: Any, form: Form) -> Callable[..., Any]:
    if form == "attention":
        return _attention(run, layer)
    if form == "mlp":
        return functools.partial(_mlp, run, layer)
    return functools.partial(_norm, run, layer, form == "norm_for_products")


class FusedLayers:
    """Our forward functions for a model's layers of some kinds."""

    def __init__(self, model: Any, kinds: frozenset[FusedKind], run: Run) -> None:
        forms = {(name, kind): form for name, kind, form in kinds}
        layers = [(layer, forms[kind]) for kind, layer in _layers(model) if kind in forms] if forms else []
        self._run, self._forwards = run, [(layer, _forward(run, layer, form)) for layer, form in layers]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The block must hold the backward pass too, which may run a layer again."""
        gave_way = isinstance(self._run, Compiler) and not self._run.works
        with contextlib.ExitStack() as replaced:
            for layer, forward in () if gave_way else self._forwards:
                replaced.enter_context(replaced_forward(layer, forward))
            yield


def _layers(model: Any) -> list[tuple[tuple[str, type], Any]]:
    return [((name, type(each)), each) for block in blocks(model).values() for name, each in block.named_modules()]


@torch.no_grad()
def fusable_layers(twin: Any) -> frozenset[FusedKind]:
    """The kinds of layer that compute what ours do."""
    groups: dict[tuple[str, type], list[Any]] = {}
    for kind, layer in _layers(twin):
        groups.setdefault(kind, []).append(layer)
    found = set[FusedKind]()
    for kind, layers in groups.items():
        if (form := _form_of(layers[0])) is not None and all(_is_equal(layer, form) for layer in layers):
            found.add((*kind, "norm_for_products" if form == "norm" and _feed_only_products(twin, layers) else form))
    return frozenset(found)


def _form_of(layer: Any) -> Form | None:
    own = inspect.unwrap(type(layer).forward)
    if ROTATION in own.__code__.co_names and ROTATION in own.__globals__:
        return "attention"
    if len(inspect.signature(own).parameters) != 2:
        return None
    if hasattr(layer, "variance_epsilon") and [name for name, _ in layer.named_parameters()] == ["weight"]:
        return "norm" if layer.weight.dim() == 1 else None
    return "mlp" if all(hasattr(layer, f"{name}_proj") for name in ("gate", "up", "down")) else None


def _is_equal(layer: Any, form: Form) -> bool:
    """On inputs both tiny and huge."""
    try:
        if form == "attention":
            own = inspect.unwrap(type(layer).forward).__globals__[ROTATION]
            inputs = [torch.randn(shape) for shape in ((2, 4, 3, 8), (2, 2, 3, 8), (2, 3, 8), (2, 3, 8))]
            theirs, ours = torch.cat(own(*inputs), 1), torch.cat(_rotate(uncompiled, own, *inputs), 1)
        else:
            width = (layer.gate_proj if form == "mlp" else layer).weight.shape[-1]
            x = torch.randn(1, 3, width) * torch.tensor([1e-4, 1, 100])[:, None]
            theirs, ours = layer(x), _forward(uncompiled, layer, form)(x)
        return ours.shape == theirs.shape and bool(((ours - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all())
    except Exception:  # it only looks like one of ours
        return False


def _feed_only_products(twin: Any, norms: list[Any]) -> bool:
    """Gives the model NaNs for the norms' outputs, and linear layers alone the real ones. Any other reader shows."""
    real: dict[Tensor, Tensor] = {}

    def hide(norm: Any, args: Any, output: Tensor) -> Tensor:
        real[hidden := torch.full_like(output, torch.nan)] = output
        return hidden

    def show(linear: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(real.get(each, each) for each in args)

    ids = torch.arange(3, 12)[None]
    expected = twin(ids, use_cache=False).logits
    with contextlib.ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(hide))
        for linear in (each for each in twin.modules() if isinstance(each, nn.Linear)):
            hooks.enter_context(linear.register_forward_pre_hook(show))
        try:
            return torch.equal(twin(ids, use_cache=False).logits, expected)
        except Exception:  # as when a router chooses among NaNs
            return False
