"""Chooses the fastest way to run a model that gives stock transformers' logprobs and gradient.

A shortcut can be wrong without any error, so each is tried on the model's twin. No list of families decides.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skyrl_train.config.trainer import PrefixSharing
from skyrl_train.error import ModelError, TrainingError, first_line
from skyrl_train.learners.sharding import MicroBatch, Sharding
from skyrl_train.learners.ways import TreeRunner, Way
from skyrl_train.models import calls, head
from skyrl_train.models.fused_layers import can_compile, fusable_layers, uncompiled
from skyrl_train.models.layers import equal_layers, layers_of
from skyrl_train.models.sight import Shown, Sight
from skyrl_train.models.twin import Twins, probing, twins_of
from skyrl_train.packing import TokenSequence, pack

CHECKED_TARGETS = 256  # of the real sequence: the stock pass holds all their logits at once
CHECKED_EAGER_TOKENS = 2048  # since eager attention holds a score for every pair
CHECK_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.25}  # for the mean difference of those logprobs

_STEM, _TURN = [*range(10, 22)], [*range(30, 47)]
_SEQUENCES = [
    _STEM + _TURN + [50, 51, 52, 53, 54, 55],
    _STEM + _TURN + [50, 60, 61],
    _STEM + _TURN + [70, 71],
    _STEM + [80, 81, 82, 83, 84, 85, 86, 87, 88, 89, 90],
    [100, 101, 102, 103, 104],
]
_PATHS = [TokenSequence(ids, range(3, len(ids))) for ids in _SEQUENCES]
_SLOPES = torch.arange(sum(len(path.targets) for path in _PATHS)).sin()  # of the probe's loss, by each logprob


def choose_way(config: Any, limit: PrefixSharing = "auto") -> Way:
    """The fastest exact way for a model that is no faster than `limit`. Refuses a model that is not causal."""
    fuses = limit == "auto" and can_compile("cuda" if torch.cuda.is_available() else "cpu")
    if (way := _choose(twins_of(config), limit, fuses)) is None:
        name = config.name_or_path or config.model_type
        raise ModelError(f"cannot train '{name}': it is no causal language model, since a token sees those after it")
    return way


@functools.cache
def _choose(twins: Twins, limit: PrefixSharing, fuses: bool) -> Way | None:
    with probing(twins):
        try:
            twin = twins[0]
        except Exception as error:
            return Way(reasons=(f"no faster way could be tried on a small copy of it: {first_line(error)}",))
        if twins.fault(_sees_ahead) == "ahead":
            return None
        stock = functools.cache(_stock)
        base = Way(attention="eager" if twins.fault(_sdpa_differs) else "sdpa")
        if limit != "plain" and not twins.fault(_head_differs):
            base = replace(base, **_head_of(twin))
        base = replace(base, layers=equal_layers(twin)) if limit == "auto" else base
        reasons: dict[str, str] = {} if limit in ("auto", "flat") else {"": f"trainer.prefix_sharing is {limit}"}
        for way in _candidates(base, limit):
            if (fault := twins.fault(functools.partial(_differs, way, stock))) is None:
                recomputes = twins.fault(functools.partial(_differs, replace(way, recomputes=True), stock)) is None
                reasons.pop(way.name, None)
                way = replace(way, recomputes=recomputes, reasons=tuple(reasons.values()))
                return _with_fused_layers(way, twins, stock) if fuses else way
            reasons.setdefault(way.name, f"not {way.name}: {fault}")
        reasons.pop("plain")
        return Way(reasons=tuple(reasons.values()))


def _with_fused_layers(way: Way, twins: Twins, stock: Any) -> Way:
    fused = replace(way, fused=fusable_layers(twins[0]))
    if fused.fused and (fault := twins.fault(functools.partial(_differs, fused, stock))):
        return replace(way, reasons=(*way.reasons, f"its layers are not compiled: {fault}"))
    return fused


def _candidates(base: Way, limit: PrefixSharing) -> Iterator[Way]:
    if limit in ("auto", "flat"):
        yield replace(base, name="flat")
    if limit != "plain":
        for attention, positions in itertools.product(dict.fromkeys([base.attention, "eager"]), (False, True)):
            yield replace(base, name="forked", attention=attention, positions=positions)
    yield base


def _differs(way: Way, stock: Any, twin: Any) -> str | None:
    expected, expected_gradient = stock(twin)
    found, [tree] = torch.zeros_like(expected), pack(_PATHS, 1000)

    def finish(batch: MicroBatch, features: Tensor, routes: Any) -> Tensor:
        def loss(logprobs: Tensor, entropies: Tensor, edges: slice) -> Tensor:
            return (logprobs * _SLOPES[batch.targets[edges]]).sum()

        inputs = runner.head_inputs(batch, features, 1.0)
        total, found[batch.targets], _ = head.score_with_loss(*inputs, loss)
        return total

    twin.zero_grad()
    try:
        runner = TreeRunner(twin, way, Sharding(torch.device("cpu")), torch.float32, "runs", run_fused=uncompiled)
        runner.run(tree, finish, recompute=way.recomputes)
    finally:
        calls.use_attention(twin, "eager")
        for layer in layers_of(twin, way.layers):
            vars(layer).pop("forward", None)
    if not (gap := (found - expected).abs().max()) <= twin.tolerance:
        return f"its logprobs would be off by {gap:.2g}"
    if not (gap := (_gradient(twin) - expected_gradient).norm() / expected_gradient.norm()) <= twin.tolerance:
        return f"its gradient would be off by {100 * gap:.2g}%"
    return None


def _stock(twin: Any) -> tuple[Tensor, Tensor]:
    """The probe's logprobs and gradient, from each sequence alone."""
    twin.zero_grad()
    logprobs = torch.cat([_logprobs(_logits(twin, path.ids), path, 0) for path in _PATHS])
    (logprobs * _SLOPES).sum().backward()
    return logprobs.detach(), _gradient(twin)


def _logits(twin: Any, ids: Any) -> Tensor:
    return twin(torch.tensor([ids]), use_cache=False).logits[0]


def _logprobs(logits: Tensor, path: TokenSequence, first: int) -> Tensor:
    """The targets' logprobs, from the logits of the columns from `first` on."""
    rows, labels = [at - 1 - first for at in path.targets], [path.ids[at] for at in path.targets]
    return logits.float().log_softmax(-1)[rows, labels]


def _gradient(twin: Any) -> Tensor:
    weights = [each for each in twin.parameters() if not each.is_meta]
    return torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in weights])


def _unlike(twin: Any, found: Tensor, expected: Tensor) -> bool:
    return found.shape != expected.shape or not (found - expected).abs().max() <= twin.tolerance


@torch.no_grad()
def _sees_ahead(twin: Any) -> str | None:
    first, second = (_logits(twin, _STEM + later)[: len(_STEM)] for later in (_TURN, _TURN[::-1]))
    third = _logits(twin, _STEM + [*range(100, 100 + len(_TURN))])[: len(_STEM)]
    return "ahead" if _unlike(twin, second, first) or _unlike(twin, third, first) else None


@torch.no_grad()
def _sdpa_differs(twin: Any) -> str | None:
    expected = _logits(twin, _SEQUENCES[0])
    try:
        calls.use_attention(twin, "sdpa")
        return "differs" if not twin._supports_sdpa or _unlike(twin, _logits(twin, _SEQUENCES[0]), expected) else None
    finally:
        calls.use_attention(twin, "eager")


@torch.no_grad()
def _head_of(twin: Any) -> dict[str, Any]:
    """Finds how the model scales and caps its head's product, by giving it a tiny and a huge one."""
    layer, given = twin.get_output_embeddings(), torch.tensor([2.0**-16, 2.0**40])

    def product(hidden: Tensor) -> Tensor:
        return given[None, :, None].repeat(1, 1, len(layer.weight))

    with calls.replaced_forward(layer, product):
        tiny, huge = _logits(twin, _STEM[:2])[:, 0].tolist()
    scale = float(f"{tiny / given[0].item():.6g}")
    return {"head_scale": scale, "head_cap": huge if huge < scale * 2.0**30 else None}


@torch.no_grad()
def _head_differs(twin: Any) -> str | None:
    layer, found = twin.get_output_embeddings(), _head_of(twin)
    hidden = calls.hidden_states(twin, torch.tensor([_STEM]))[0][0]
    logits = hidden @ layer.weight.T * found["head_scale"]
    logits = (logits / found["head_cap"]).tanh() * found["head_cap"] if found["head_cap"] else logits
    return (
        "differs" if getattr(layer, "bias", None) is not None or _unlike(twin, logits, _logits(twin, _STEM)) else None
    )


@torch.no_grad()
def check_against_stock(
    model: Any,
    way: Way,
    sharding: Sharding,
    dtype: torch.dtype,
    path: TokenSequence,
    ours: Tensor,
    temperature: float,
    sight: Sight,
) -> None:
    """Raises unless the learner's logprobs of a real sequence are those of the stock forward pass.

    The sampler and the learner could share a mistake, and a twin has neither the model's size nor its weights.
    """
    limit = CHECKED_EAGER_TOKENS if way.attention == "eager" else len(path.ids)
    early = path.targets[: len(path.targets) - len(path.targets) // 4]  # so that a look ahead would show too
    last = max((at for at in early if at <= limit), default=0)
    chosen = [index for index, at in enumerate(path.targets) if last - CHECKED_TARGETS < at <= last]
    if not chosen:
        return
    checked = TokenSequence(path.ids, [path.targets[index] for index in chosen])
    seen, first = TokenSequence(path.ids[:last], ()), checked.targets[0] - 1

    def stock_logits() -> Tensor:
        if not seen.has_pictures:
            return calls.logits_at(model, torch.tensor([seen.ids], device=sharding.device), slice(first, None))[0][0]
        with sight.showing(Shown([seen.ids])) as (whole, ids, keywords):
            return calls.logits_at(whole, ids, slice(first, None), **keywords)[0][0]

    with contextlib.ExitStack() as stock, calls.autocast(sharding.device, dtype):
        stock.callback(calls.use_attention, model, model.config._attn_implementation)
        calls.use_attention(model, way.attention)
        for layer in layers_of(model, way.layers):
            stock.enter_context(calls.replaced_forward(layer, None))
        logits = sharding.run(stock_logits)
    sharding.end_pass()
    gap = (_logprobs(logits.float() / temperature, checked, first).cpu() - ours[chosen]).abs().mean()
    with sharding.replicas.ranks.together():
        if gap > CHECK_TOLERANCES[dtype] / min(temperature, 1):
            raise TrainingError(
                f"the learner's logprobs of a real sequence are off by {gap:.2g} a token from those of transformers' "
                f"own forward pass, though the {way.name} way was exact on a small copy of the model. Nothing was "
                "trained. Set trainer.prefix_sharing=plain, which takes no shortcut"
            )
