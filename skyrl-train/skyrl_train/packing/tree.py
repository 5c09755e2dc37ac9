"""One prefix tree, laid out flat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Path:
    """A token sequence, and the rising positions (from 1) of the tokens whose logprobs are wanted."""

    ids: Sequence[int]
    targets: Sequence[int]


class Branch(NamedTuple):
    """A path as a tree takes it."""

    inputs: Ints  # the ids that must be run: all before the last target
    positions: Ints  # of the inputs that predict a target
    labels: Ints  # the targets' ids
    first_target: int  # where its targets start among those of all paths


class Run(NamedTuple):
    """Nodes `start:stop` follow each other without a fork. They are seen by themselves and by `stop:end`, no others."""

    start: int
    stop: int
    end: int


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order, so that a node's descendants come right after it.

    A target is an edge: several may leave one node, with the same label or with different ones.
    """

    ids: Ints
    positions: Ints
    uses: Ints  # how many paths go through each node
    runs: list[Run]
    edge_nodes: Ints  # rising
    edge_labels: Ints
    edge_targets: Ints  # each edge's index among the targets of all paths

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def predictions(self) -> int:
        """The nodes that an edge leaves."""
        return len(np.unique(self.edge_nodes))

    @property
    def pairs(self) -> int:
        """Of a node and one that it sees."""
        return int(self.positions.sum()) + len(self)

    def padded(self, multiple: int) -> "Tree":
        """With a chain of nodes at its end that no path uses, up to a length that is a multiple and not zero."""
        size = len(self)
        added = -size % multiple if size else multiple
        if not added:
            return self
        return replace(
            self,
            ids=np.pad(self.ids, (0, added)),
            positions=np.concatenate([self.positions, np.arange(added)]),
            uses=np.pad(self.uses, (0, added)),
            runs=[*self.runs, Run(size, size + added, size + added)],
        )


_NONE = np.empty(0, dtype=np.int64)
FILLER = Tree(_NONE, _NONE, _NONE, [], _NONE, _NONE, _NONE).padded(1)  # for a rank that must run something


def build_tree(branches: Sequence[Branch], shared: Sequence[int]) -> Tree:
    """Takes branches in lexical order, and how many inputs each shares with the one before (0 for the first)."""
    ids = np.concatenate([branch.inputs[kept:] for branch, kept in zip(branches, shared, strict=True)])
    positions, ends, uses = np.empty_like(ids), np.empty_like(ids), np.zeros_like(ids)
    edge_nodes = []
    nodes, size = ids[:0], 0  # the nodes along the current branch
    for branch, kept in zip(branches, shared, strict=True):
        added = np.arange(size, size + len(branch.inputs) - kept)
        positions[added] = np.arange(kept, len(branch.inputs))
        nodes, size = np.concatenate([nodes[:kept], added]), size + len(added)
        ends[nodes] = size
        uses[nodes] += 1
        edge_nodes.append(nodes[branch.positions])

    # A node goes on with its predecessor's run if it is that node's only child, which is when their subtrees end alike.
    bounds = [0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), size]
    order = np.argsort(np.concatenate(edge_nodes), kind="stable")
    return Tree(
        ids=ids,
        positions=positions,
        uses=uses,
        runs=[Run(start, stop, int(ends[start])) for start, stop in zip(bounds, bounds[1:], strict=False)],
        edge_nodes=np.concatenate(edge_nodes)[order],
        edge_labels=np.concatenate([branch.labels for branch in branches])[order],
        edge_targets=np.concatenate([branch.first_target + np.arange(len(branch.labels)) for branch in branches])[
            order
        ],
    )
