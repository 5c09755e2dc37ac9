"""Runs a prefix tree through transformers' own model, in one of three ways.

- **flat**: one call over all of the tree's nodes. Only attention is replaced.
- **forked**: the model's code, untouched. A stem runs once, and what follows it runs on copies of its cache. Their
  gradients add up in that cache before the stem's own backward pass (arXiv 2602.00482).
- **plain**: each sequence alone.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from skyrl_train.learners.sharding import MicroBatch, Sharding
from skyrl_train.models import calls, fused_layers, head, states
from skyrl_train.models.layers import LayerKind, use_our_layers
from skyrl_train.models.router_loss import Routes, recorded_routes
from skyrl_train.models.routes import replaying
from skyrl_train.models.sight import Sight
from skyrl_train.models.tree_attention import TREE_ATTENTION, Kernel
from skyrl_train.packing import FILLER, Call, Tree, fork_calls

type Finish = Callable[[MicroBatch, Tensor, Routes], Tensor | None]
"""Takes the hidden states, or the logits, of a call's nodes that predict a target. Returns their loss, if it trains."""


@dataclass(frozen=True)
class Way:
    """How a model is run. Each choice but the defaults is a shortcut that `choose_way` has shown to be exact."""

    name: Literal["flat", "forked", "plain"] = "plain"
    attention: str = "eager"  # transformers' own, wherever that runs
    positions: bool = False  # whether a call on a forked cache must be told its positions
    head_scale: float | None = None  # None: the head is not just a product, so the model computes its own logits
    head_cap: float | None = None
    layers: frozenset[LayerKind] = frozenset()  # those that ours replace
    fused: frozenset[fused_layers.FusedKind] = frozenset()  # those that a GPU runs compiled
    recomputes: bool = False  # whether activation checkpointing works
    reasons: tuple[str, ...] = ()  # why it is no faster way

    def __str__(self) -> str:
        shares = "each sequence alone" if self.name == "plain" else "a shared prefix once"
        return "; ".join([f"{self.name}, computing {shares}", *self.reasons])

    def size(self, tree: Tree) -> int:
        """The tokens that go through the model for a tree, without padding."""
        if self.name == "flat":
            return len(tree)
        stems, leaves = fork_calls(tree, share=self.name == "forked")
        return sum(len(row) for call in (*stems, *leaves) for row in call.rows)


@dataclass
class _Stem:
    loss: Tensor | None
    cache: Any
    leaves: Any  # the same cache, cut off from the stem's graph
    shift: int  # of the positions after it, by its pictures and those before


class TreeRunner:
    """Runs trees through a model, and unless gradients are off, backward too."""

    def __init__(
        self,
        model: Any,
        way: Way,
        sharding: Sharding,
        dtype: torch.dtype,
        kernel: Kernel,
        *,
        logits: bool = True,
        sight: Sight | None = None,
        run_fused: fused_layers.Run | None = None,
    ) -> None:
        """Without `logits`, the caller has a head of its own and always gets hidden states.

        With `run_fused`, the way's fused layers are used on any device, and run by that instead of the compiler.
        """
        self._model, self._way, self._sharding, self._dtype, self._kernel = model, way, sharding, dtype, kernel
        self._sight = sight or Sight(None, model, sharding.device, dtype)
        self._own_logits = logits and way.head_scale is None
        self._head_gradient: list[Tensor] = []  # one for all of a tree's stems, which wait for their backward pass
        calls.use_attention(model, TREE_ATTENTION if way.name == "flat" else way.attention)
        use_our_layers(model, way.layers)
        fused = way.fused if run_fused or fused_layers.can_compile(sharding.device.type) else frozenset()
        self._fused = fused_layers.FusedLayers(model, fused, run_fused or fused_layers.COMPILER)

    def run(self, tree: Tree, finish: Finish, *, recompute: bool = False, routes: bool = False) -> None:
        with self._fused.in_use():
            self._run(tree, finish, recompute, routes)

    def _run(self, tree: Tree, finish: Finish, recompute: bool, routes: bool) -> None:
        def call(batch: MicroBatch, **keywords: Any) -> tuple[Tensor | None, Any]:
            caches = []

            def forward() -> Tensor | None:
                with recorded_routes(self._model, routes) as recorded:
                    features, cache = self._features(batch, recompute and torch.is_grad_enabled(), keywords)
                caches.append(cache)
                if self._sharding.replicas.count > 1 and (zero := self._sight.idle_tower()) is not None:
                    features = features + zero
                return finish(batch, features, recorded)

            return self._sharding.run(forward), caches[0]

        self._head_gradient.clear()  # of a pass that failed
        if self._way.name != "flat":
            self._run_forked(tree, call)
            return
        batch = self._sharding.micro_batch(tree, self._kernel)
        if (loss := call(batch, position_ids=batch.positions[None], tree=batch.layout)[0]) is not None:
            loss.backward()

    def head_inputs(
        self, batch: MicroBatch, features: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor | None, head.Edges]:
        """The arguments of `head.score` for what a `Finish` was given."""
        edges = head.Edges(
            batch.rows, batch.labels, temperature, self._way.head_cap, batch.support, self._head_gradient
        )
        if (scale := self._way.head_scale) is None:
            return features, None, edges
        hidden = features if scale == 1 else features * scale
        return hidden.to(self._dtype), self._model.get_output_embeddings().weight, edges

    def _run_forked(self, tree: Tree, call: Callable[..., tuple[Tensor | None, Any]]) -> None:
        stem_calls, leaf_calls = fork_calls(tree, share=self._way.name == "forked")
        # A call of a sharded model is a collective, so each rank makes as many of both kinds.
        counts = self._sharding.replicas.ranks.most(len(stem_calls), len(leaf_calls))
        owned, stems = np.zeros(len(tree), dtype=bool), list[_Stem]()

        def run(own: list[Call], at: int, **keywords: Any) -> tuple[Tensor | None, Any]:
            if at >= len(own):
                return call(MicroBatch.of_rows(FILLER, [np.arange(1)], np.ones(1, bool), self._sharding.device))
            shift = 0 if (stem := own[at].stem) is None else stems[stem].shift
            batch = MicroBatch.of_rows(tree, own[at].rows, owned, self._sharding.device, shift)
            if stem is not None:
                keywords["cache"] = states.keep_read_states(states.select(stems[stem].leaves, [0] * len(batch.ids)))
                keywords |= {"position_ids": batch.positions} if self._way.positions or shift else {}
            return call(batch, **keywords)

        def shift_after(at: int) -> int:
            if at >= len(stem_calls) or not tree.pictures:
                return 0
            [nodes], stem = stem_calls[at]
            return self._sight.shift(tree.tokens(nodes)) + (0 if stem is None else stems[stem].shift)

        for at in range(counts[0]):
            loss, cache = run(stem_calls, at, use_cache=True)
            if cache is None and at < len(stem_calls):
                raise NotImplementedError("it returns no cache")
            stems.append(_Stem(loss, cache, states.detached(cache), shift_after(at)))
        for at in range(counts[1]):
            if (loss := run(leaf_calls, at)[0]) is not None:
                loss.backward()
        while stems and (stem := stems.pop()).loss is not None:
            pairs = zip(states.tensors_of(stem.cache), states.tensors_of(stem.leaves), strict=True)
            flows = [(made, leaf.grad) for made, leaf in pairs if made.requires_grad and leaf.grad is not None]
            outputs, gradients = zip((stem.loss, None), *flows, strict=True)
            torch.autograd.backward(outputs, gradients)

    def _features(self, batch: MicroBatch, recompute: bool, keywords: dict[str, Any]) -> tuple[Tensor, Any]:
        model, ids = self._model, batch.ids.view(-1, batch.ids.shape[-1])
        recomputing = calls.recomputing(model) if recompute and self._way.recomputes else contextlib.nullcontext()
        replay = contextlib.nullcontext() if batch.routes is None else replaying(model, batch.routes)
        with calls.autocast(self._sharding.device, self._dtype), replay, recomputing, contextlib.ExitStack() as during:
            if batch.shown is not None:
                model, ids, of_pictures = during.enter_context(self._sight.showing(batch.shown))
                keywords = keywords | of_pictures
            if not self._own_logits:
                hidden, cache = calls.hidden_states(model, ids, **keywords)
                return hidden.flatten(0, 1).index_select(0, batch.predictors), cache
            first = int(batch.predictors[0]) if len(ids) == 1 and len(batch.predictors) else 0  # a prompt needs none
            logits, cache = calls.logits_at(model, ids, slice(first, None), **keywords)
            return logits.flatten(0, 1).index_select(0, batch.predictors - first), cache
