"""Deals a mini-batch to the replicas of a model, so that each gets only its share, and joins their outputs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from skyrl_train.algorithms.policy_loss import POLICY_LOSSES
from skyrl_train.learners.base import Example, ForwardOutput, Objective, Share
from skyrl_train.learners.losses import MiniBatchLoss, gives_gradient, weights_of
from skyrl_train.models.cost import Cost
from skyrl_train.packing import Span, Spans, common_length, deal

type Run = Callable[[list[Share]], ForwardOutput]
"""Has each replica run its share. The scores come share after share."""

_EXAMPLES_IN = {"sequence": 1, "pair": 2}


@dataclass(frozen=True)
class Dealer:
    """It works from lengths and shared prefixes, and leaves building the trees to the replicas."""

    replicas: int
    budget: Callable[[int], int]  # nodes in a tree, given the longest sequence
    cost: Cost
    may_skip: bool = True  # an example that gives the policy loss no gradient

    def forward(self, examples: Sequence[Example], score: Run) -> ForwardOutput:
        return self._run(Share(examples), score)

    def train_critic(self, examples: Sequence[Example], objective: Objective, train: Run) -> ForwardOutput:
        return self._run(Share(examples, weights=weights_of(examples, objective)), train)

    def train_policy(self, examples: Sequence[Example], objective: Objective, score: Run, train: Run) -> ForwardOutput:
        """Figures of a sequence or a pair are left to its replica. Those of the batch are worked out here."""
        loss, needed = POLICY_LOSSES[objective.loss], gives_gradient(examples, objective, may_skip=self.may_skip)
        weights = weights_of(examples, objective)[torch.tensor(needed, dtype=torch.bool)]
        whole, ahead = Share(itertools.compress(examples, needed), weights=weights), ForwardOutput([], 0, 0)
        if loss.figures is not None and loss.scope == "batch" and self.replicas > 1:
            ahead = self._run(Share(whole, wants_entropies=loss.needs_entropy), score)
            entropies = None if ahead.entropies is None else _joined(ahead.entropies)
            whole.figures = MiniBatchLoss(whole, objective).figures(_joined(ahead.scores), entropies)
        result = self._run(whole, train, _EXAMPLES_IN.get(loss.scope, 0) if loss.figures else 0)
        scored = iter(result.scores)
        scores = [next(scored) if each else None for each in needed]
        return replace(
            result, scores=scores, computed=result.computed + ahead.computed, flops=result.flops + ahead.flops
        )

    def _run(self, whole: Share, run: Run, together: int = 0) -> ForwardOutput:
        """So many examples in a row stay `together`. With 0, even the sequences of one may go to different replicas."""
        if self.replicas == 1:
            return run([whole])
        split = [[each] if together or len(each.paths) < 2 else each.by_path() for each in whole]
        parts, counts, step = [*itertools.chain(*split)], [*map(len, split)], together or 1
        budget = self.budget(max((len(path.ids) for part in parts for path in part.paths), default=0))
        spans = self._deal([*itertools.batched(parts, step)], budget)
        places = [[range(first * step, min(stop * step, len(parts))) for first, stop in own] for own in spans]
        weights = whole.weights if whole.weights is None else whole.weights[np.repeat(range(len(whole)), counts)]
        figures = whole.figures if whole.figures is None else whole.figures.split([*map(len, parts)])

        def share(micro_batches: list[range]) -> Share:
            own = [*itertools.chain(*micro_batches)]
            return Share(
                map(parts.__getitem__, own),
                micro_batches=[*map(len, micro_batches)],
                budget=budget,
                weights=None if weights is None else weights[own],
                figures=None if figures is None or not own else torch.cat([figures[at] for at in own]),
                wants_entropies=whole.wants_entropies,
            )

        result = run([*map(share, places)])
        order = np.argsort([at for own in places for micro_batch in own for at in micro_batch])

        def by_example(dealt: Sequence[Tensor | None]) -> list[Tensor | None]:
            found = map(dealt.__getitem__, order)
            return [next(found) if count == 1 else _joined([*itertools.islice(found, count)]) for count in counts]

        return replace(
            result, scores=by_example(result.scores), entropies=result.entropies and by_example(result.entropies)
        )

    def _deal(self, units: Sequence[Sequence[Example]], budget: int) -> list[list[Span]]:
        """Divides units that cannot be split into micro-batches, and returns each replica's.

        A group's episodes come in a row, so each sequence is compared only with the one before it.
        """
        figures, before = np.zeros((4, len(units)), np.int64), np.empty(0, np.int64)
        for at, unit in enumerate(units):
            nodes, shared, pairs, targets = 0, 0, 0, 0
            for path in (path for example in unit for path in example.paths if len(path.targets)):
                inputs = path.array[: path.targets[-1]]
                common, before = common_length(before, inputs), inputs
                shared, kept = (shared, common) if nodes else (common, 0)
                nodes, pairs = nodes + len(inputs) - kept, pairs + (len(inputs) ** 2 - kept**2) // 2
                targets += len(path.targets)
            figures[:, at] = nodes, shared, pairs, targets
        spans, repeated = Spans(*figures[:2]), (figures[1] ** 2 // 2).tolist()
        pairs_up_to, targets_up_to = ([0, *np.cumsum(each).tolist()] for each in (figures[2] - repeated, figures[3]))

        def cost(span: Span) -> int:
            first, stop = span
            pairs = pairs_up_to[stop] - pairs_up_to[first] + repeated[first]
            return self.cost.forward(spans.size(span), targets_up_to[stop] - targets_up_to[first], pairs)

        return deal(spans, budget, self.replicas, cost)


def _joined(parts: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([torch.empty(0), *(part for part in parts if part is not None)])
