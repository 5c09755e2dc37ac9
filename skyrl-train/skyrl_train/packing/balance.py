"""Dividing paths among replicas, which run their trees in lockstep."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence

from skyrl_train.packing.pack import Forest, Span
from skyrl_train.packing.tree import FILLER, Path, Tree


def balance(paths: Sequence[Path], budget: int, replicas: int, cost: Callable[[Tree], float]) -> list[list[Tree]]:
    """Each replica's trees. All have as many, since each pass through a sharded model is a collective.

    A round takes as long as its dearest tree, so trees of like cost share one. Within it, the dearest goes to the
    replica that has had the least. `FILLER` fills the last round.
    """
    forest = Forest(paths)
    if replicas == 1:
        return [[forest.tree(span) for span in forest.spans(budget)]]
    trees = [forest.tree(span) for span in _even_spans(forest, budget, replicas)]
    shares: list[list[Tree]] = [[] for _ in range(replicas)]
    totals = [0.0] * replicas
    for dealt in itertools.batched(sorted(trees, key=cost, reverse=True), replicas):
        takers = sorted(range(replicas), key=totals.__getitem__)
        for taker, tree in zip(takers, [*dealt, *[FILLER] * (replicas - len(dealt))], strict=True):
            shares[taker].append(tree)
            totals[taker] += cost(tree)
    return shares


def _even_spans(forest: Forest, budget: int, replicas: int) -> list[Span]:
    """At the least budget that needs no more rounds, which fills the last one. Unless the stems make that slower."""

    def rounds(spans: Sequence[Span]) -> int:
        return math.ceil(len(spans) / replicas)

    def duration(spans: Sequence[Span]) -> int:
        return sum(sorted(map(forest.size, spans), reverse=True)[::replicas])

    full = list(forest.spans(budget))
    least = bisect.bisect_left(range(budget), True, key=lambda size: rounds([*forest.spans(size)]) <= rounds(full))
    return min(full, list(forest.spans(least)), key=duration)
