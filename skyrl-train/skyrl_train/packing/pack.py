"""Dividing paths among trees that fit a token budget."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from skyrl_train.packing.tree import Branch, Ints, Path, Tree, build_tree

type Span = tuple[int, int]


def pack(paths: Sequence[Path], budget: int) -> Iterator[Tree]:
    """Yields trees of at most `budget` nodes that together hold every target once.

    A subtree that fits stays whole. One that does not is split, and only its stem is repeated. A path that is longer
    than the budget runs alone, with the paths that it contains.
    """
    forest = Forest(paths)
    return map(forest.tree, forest.spans(budget))


class Forest:
    """Paths in lexical order. A tree is a span of them, so a division can be weighed before any tree is built."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._branches = branches = sorted(_branches(paths), key=lambda branch: branch.inputs.tobytes())
        self._lengths = np.array([len(branch.inputs) for branch in branches])
        self._shared = np.array([0, *(_common(a.inputs, b.inputs) for a, b in itertools.pairwise(branches))])
        self._added = np.cumsum(self._lengths - self._shared)

    def spans(self, budget: int) -> Iterator[Span]:
        def fits(first: int, stop: int) -> bool:
            size = self.size((first, stop))
            return size <= budget or size == self._lengths[stop - 1]

        if not self._branches:
            return
        first, subtrees = 0, [(0, len(self._branches))]
        while subtrees:
            start, stop = subtrees.pop()
            if not fits(start, stop):
                inner = self._shared[start + 1 : stop]
                forks = [start, *(start + 1 + np.flatnonzero(inner == inner.min())), stop]
                subtrees += reversed(list(itertools.pairwise(forks)))
            elif not fits(first, stop):
                yield first, start
                first = start
        yield first, len(self._branches)

    def size(self, span: Span) -> int:
        first, stop = span
        return int(self._lengths[first] + self._added[stop - 1] - self._added[first])

    def tree(self, span: Span) -> Tree:
        first, stop = span
        return build_tree(self._branches[first:stop], [0, *self._shared[first + 1 : stop]])


def _branches(paths: Sequence[Path]) -> Iterator[Branch]:
    first_target = 0
    for path in paths:
        ids, targets = np.asarray(path.ids, dtype=np.int64), np.asarray(path.targets, dtype=np.int64)
        if not len(targets):
            continue
        if targets[0] < 1 or targets[-1] >= len(ids) or (np.diff(targets) < 1).any():
            raise ValueError(f"targets must be rising positions from 1 to {len(ids) - 1}, not {path.targets}")
        yield Branch(ids[: targets[-1]], targets - 1, ids[targets], first_target)
        first_target += len(targets)


def _common(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
