"""Packs token sequences into prefix trees, and deals them to the replicas of a model."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skyrl_gym.pictures import FIRST_PICTURE_ID, PictureToken, picture_spans
from skyrl_train.sequences import as_array

type Ints = NDArray[np.int64]

type Experts = NDArray[np.int16]  # [tokens, layers, top-k]; -1 where they are not known
type Span = tuple[int, int]

STEM_SAVES = 32  # tokens; a shared prefix that saves fewer is repeated, since a call of the model has a cost of its own
PADDING = 128  # tokens that any batch of leaves may be padded by
BUDGET_STEPS = 128  # in which a budget is lowered
BATCH_CACHE = 8  # times its tree's size
PIECE, PIECES = 1024, 8  # the fewest tokens in a piece of a long run, and the most pieces along a sequence


@dataclass(frozen=True, eq=False)
class Support:
    """For each of some tokens, the ids that top-k and top-p left it to be drawn from."""

    ids: NDArray[np.int32]  # one set after another
    sizes: Ints

    @classmethod
    def of(cls, sets: Sequence[Sequence[int] | NDArray[np.int32]]) -> "Support":
        ids = np.concatenate([np.empty(0, np.int32), *(np.asarray(each, np.int32) for each in sets)])
        return cls(ids, np.array([*map(len, sets)], np.int64))

    @classmethod
    def joined(cls, parts: Sequence["Support"]) -> "Support":
        return cls(np.concatenate([part.ids for part in parts]), np.concatenate([part.sizes for part in parts]))

    def sets(self) -> list[list[int]]:
        return [each.tolist() for each in np.split(self.ids, self.sizes.cumsum())[:-1]]

    def take(self, tokens: Ints) -> "Support":
        sizes = self.sizes[tokens]
        shifts = np.repeat(self.sizes.cumsum()[tokens] - sizes.cumsum(), sizes)
        return Support(self.ids[np.arange(len(shifts)) + shifts], sizes)


@dataclass(frozen=True)
class TokenSequence:
    """A token sequence, and the rising positions (from 1) of the tokens whose logprobs are wanted."""

    ids: Sequence[int]
    targets: Sequence[int]
    support: Support | None = None  # of each target; None: the whole vocabulary
    routes: Experts | None = None  # of each id but the last, if they are to be replayed

    @functools.cached_property
    def array(self) -> NDArray[np.signedinteger[Any]]:
        """The ids, in 32 bits unless a picture's is among them."""
        try:
            return as_array(self.ids, "i")
        except ValueError:
            return as_array(self.ids, "q")

    @property
    def has_pictures(self) -> bool:
        return self.array.dtype == np.int64 and bool(self.array.max() >= FIRST_PICTURE_ID)


class Branch(NamedTuple):
    """A token sequence as a tree takes it."""

    inputs: Ints  # the ids that must be run: all before the last target
    positions: Ints  # of the inputs that predict a target
    labels: Ints  # the targets' ids
    first_target: int  # where its targets start among those of all sequences
    support: Support | None = None
    routes: Experts | None = None  # of the inputs
    pictures: Sequence[PictureToken] = ()


class Segment(NamedTuple):
    """A run of a tree's nodes.

    Nodes `start:stop` follow each other without a fork. They are seen by themselves and by `stop:end`, no others.
    """

    start: int
    stop: int
    end: int


@dataclass(frozen=True)
class Tree:
    """Token sequences merged into a prefix tree, so that a shared prefix is computed once.

    Its nodes are in depth-first order, so that a node's descendants come right after it.

    A target is an edge: several may leave one node, with the same label or with different ones.
    """

    ids: Ints
    positions: Ints
    uses: Ints  # how many sequences go through each node
    runs: list[Segment]
    edge_nodes: Ints  # rising
    edge_labels: Ints
    edge_targets: Ints  # each edge's index among the targets of all sequences
    edge_support: Support | None = None
    routes: Experts | None = None
    route_conflicts: int = 0  # how often a sequence had other routes for a node than the one that came first
    pictures: Mapping[int, PictureToken] = field(default_factory=dict)  # by their ids

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def predictions(self) -> int:
        """How many nodes an edge leaves, which are those that predict a target."""
        return len(np.unique(self.edge_nodes))

    @property
    def pairs(self) -> int:
        """How many pairs there are of a node and one that it sees."""
        return int(self.positions.sum()) + len(self)

    def tokens(self, nodes: Ints) -> list[int]:
        """These nodes' ids, with each picture's own token."""
        return [self.pictures.get(token, token) for token in self.ids[nodes].tolist()]

    def padded(self, multiple: int) -> "Tree":
        """The tree padded to a multiple of `multiple`, and not zero, by a last chain of nodes that no sequence uses."""
        size = len(self)
        added = -size % multiple if size else multiple
        if not added:
            return self
        return replace(
            self,
            ids=np.pad(self.ids, (0, added)),
            positions=np.concatenate([self.positions, np.arange(added)]),
            uses=np.pad(self.uses, (0, added)),
            runs=[*self.runs, Segment(size, size + added, size + added)],
            routes=None if self.routes is None else np.pad(self.routes, [(0, added), (0, 0), (0, 0)], "edge"),
        )


_NONE = np.empty(0, dtype=np.int64)
FILLER = Tree(_NONE, _NONE, _NONE, [], _NONE, _NONE, _NONE).padded(1)  # for a rank that must run something


def build_tree(branches: Sequence[Branch], shared: Sequence[int]) -> Tree:
    """Merges branches into a tree.

    It takes them in lexical order, and how many inputs each shares with the one before (0 for the first).
    """
    ids = np.concatenate([branch.inputs[kept:] for branch, kept in zip(branches, shared, strict=True)])
    positions, ends, uses = np.empty_like(ids), np.empty_like(ids), np.zeros_like(ids)
    edge_nodes, conflicts = [], 0
    routes = None if (given := branches[0].routes) is None else np.full((len(ids), *given.shape[1:]), -1, np.int16)
    nodes, size = ids[:0], 0  # the nodes along the current branch
    for branch, kept in zip(branches, shared, strict=True):
        added = np.arange(size, size + len(branch.inputs) - kept)
        positions[added] = np.arange(kept, len(branch.inputs))
        nodes, size = np.concatenate([nodes[:kept], added]), size + len(added)
        ends[nodes] = size
        uses[nodes] += 1
        edge_nodes.append(nodes[branch.positions])
        if routes is not None and branch.routes is not None:
            routes[nodes], differing = _merged(routes[nodes], branch.routes)
            conflicts += differing

    # A node goes on with its predecessor's run if it is that node's only child, which is when their subtrees end alike.
    bounds = [0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), size]
    order = np.argsort(np.concatenate(edge_nodes), kind="stable")
    supports = [branch.support for branch in branches if branch.support is not None]
    return Tree(
        ids=ids,
        positions=positions,
        uses=uses,
        runs=[Segment(start, stop, int(ends[start])) for start, stop in zip(bounds, bounds[1:], strict=False)],
        edge_nodes=np.concatenate(edge_nodes)[order],
        edge_labels=np.concatenate([branch.labels for branch in branches])[order],
        edge_targets=np.concatenate([branch.first_target + np.arange(len(branch.labels)) for branch in branches])[
            order
        ],
        edge_support=Support.joined(supports).take(order) if supports else None,
        routes=routes,
        route_conflicts=conflicts,
        pictures={int(token): token for branch in branches for token in branch.pictures},
    )


def _merged(held: Experts, given: Experts) -> tuple[Experts, int]:
    """The routes that are held, and the given ones where none are; and the number of tokens on which they differ."""
    both = (held >= 0) & (given >= 0)
    return np.where(held >= 0, held, given), int((both & (np.sort(held) != np.sort(given))).any((1, 2)).sum())


class Call(NamedTuple):
    """One call of a model that runs a tree by forking its cache."""

    rows: list[Ints]  # the nodes of each row of the batch
    stem: int | None  # the stem whose cache the rows go on from


def fork_calls(tree: Tree, *, share: bool) -> tuple[list[Call], list[Call]]:
    """Divides a tree into stems, whose cache is kept and forked, and batches of the leaves that go on from one.

    A stem comes after the one that it goes on from. Without `share` there is none, and each sequence runs alone.

    A long run goes in pieces, all but the last of them stems. The backward pass of a recurrent layer's torch code takes
    time with the square of a call's length, and much memory. Pieces are few, since each keeps a cache of all before it.
    """
    piece = max(PIECE, int(tree.positions.max()) // PIECES)
    leaves_before = np.cumsum([0, *(run.stop == run.end for run in tree.runs)])
    starts = [run.start for run in tree.runs]
    stems: list[Call] = []
    leaves: dict[int | None, list[Ints]] = {}
    above: list[tuple[int, int | None, Ints]] = []  # each ancestor's end, its stem, and the nodes since that stem
    for at, run in enumerate(tree.runs):
        while above and above[-1][0] <= run.start:
            above.pop()
        _, stem, nodes = above[-1] if above else (0, None, _NONE)
        nodes = np.concatenate([nodes, np.arange(run.start, run.stop)])
        if share and len(nodes) >= 2 * piece:
            *pieces, nodes = _pieces(tree, nodes, len(nodes) // piece)
            for row in pieces:
                stems.append(Call([row], stem))
                stem = len(stems) - 1
        sharers = leaves_before[bisect.bisect_left(starts, run.end)] - leaves_before[at]
        saves = len(nodes) * (sharers - 1) >= STEM_SAVES or tree.ids[nodes].max() >= FIRST_PICTURE_ID
        if run.stop == run.end:
            leaves.setdefault(stem, []).append(nodes)
        elif share and len(nodes) > 1 and saves:
            stems.append(Call([nodes], stem))
            above.append((run.end, len(stems) - 1, _NONE))
        else:
            above.append((run.end, stem, nodes))
    room = BATCH_CACHE * len(tree) if share else 0
    return stems, [Call(rows, stem) for stem, own in leaves.items() for rows in _batches(tree, own, room)]


def _pieces(tree: Tree, nodes: Ints, count: int) -> list[Ints]:
    """Cuts a run into about so many pieces, and never inside a picture, whose tokens may see each other."""
    text, cuts = np.flatnonzero(tree.ids[nodes] < FIRST_PICTURE_ID), [0]
    for even in np.cumsum([*map(len, np.array_split(nodes, count))])[:-1]:
        if (at := np.searchsorted(text, even)) < len(text) and text[at] > cuts[-1] + 1:
            cuts.append(text[at])
    return np.split(nodes, cuts[1:])


def _batches(tree: Tree, leaves: list[Ints], room: int) -> Iterator[list[Ints]]:
    """Batches leaves of like length. Each row gets a copy of the stem's cache, and `room` bounds their tokens."""
    batch: list[Ints] = []
    for leaf in sorted(leaves, key=len, reverse=True):
        if batch:
            real, rows = sum(map(len, batch)) + len(leaf), len(batch) + 1
            if rows * len(batch[0]) - real > max(PADDING, real // 4) or rows * tree.positions[batch[0][-1]] >= room:
                yield batch
                batch = []
        batch.append(leaf)
    yield batch


def pack(paths: Sequence[TokenSequence], budget: int, first_target: int = 0) -> Iterator[Tree]:
    """Yields trees of at most `budget` nodes that together hold every target once, numbered from `first_target`.

    A subtree that fits stays whole. One that does not is split, and only its shared prefix is repeated. A sequence
    that is longer than the budget runs alone, with the sequences that it contains.
    """
    branches = sorted(_branches(paths, first_target), key=lambda branch: branch.inputs.tobytes())
    shared = [0, *(common_length(a.inputs, b.inputs) for a, b in itertools.pairwise(branches))][: len(branches)]
    for first, stop in Spans([len(branch.inputs) for branch in branches], shared).within(budget):
        yield build_tree(branches[first:stop], [0, *shared[first + 1 : stop]])


class Spans:
    """Divides a row of token sequences into spans that each make a tree, before any tree is built."""

    def __init__(self, lengths: Sequence[int] | Ints, shared: Sequence[int] | Ints) -> None:
        """`shared` is how many nodes each has in common with the one before."""
        self._shared, nodes = np.asarray(shared, np.int64), np.asarray(lengths, np.int64)
        self._lengths, self._added = nodes.tolist(), np.cumsum(nodes - self._shared).tolist()

    def within(self, budget: int) -> Iterator[Span]:
        def fits(first: int, stop: int) -> bool:
            size = self.size((first, stop))
            return size <= budget or size == self._lengths[stop - 1]

        if not self._lengths:
            return
        first, subtrees = 0, [(0, len(self._lengths))]
        while subtrees:
            start, stop = subtrees.pop()
            if not fits(start, stop):
                inner = self._shared[start + 1 : stop]
                forks = [start, *(start + 1 + np.flatnonzero(inner == inner.min())).tolist(), stop]
                subtrees += reversed(list(itertools.pairwise(forks)))
            elif not fits(first, stop):
                yield first, start
                first = start
        yield first, len(self._lengths)

    def size(self, span: Span) -> int:
        first, stop = span
        return self._lengths[first] + self._added[stop - 1] - self._added[first]


def _branches(paths: Sequence[TokenSequence], first_target: int) -> Iterator[Branch]:
    for path in paths:
        ids, targets = path.array.astype(np.int64), np.asarray(path.targets, dtype=np.int64)
        if not len(targets):
            continue
        if targets[0] < 1 or targets[-1] >= len(ids) or (np.diff(targets) < 1).any():
            raise ValueError(f"targets must be rising positions from 1 to {len(ids) - 1}, not {path.targets}")
        routes = None if path.routes is None else path.routes[: targets[-1]]
        pictures = (
            [token for _, token in picture_spans(path.ids[: targets[-1]])] if ids.max() >= FIRST_PICTURE_ID else []
        )
        yield Branch(ids[: targets[-1]], targets - 1, ids[targets], first_target, path.support, routes, pictures)
        first_target += len(targets)


def common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def deal(spans: Spans, budget: int, replicas: int, cost: Callable[[Span], float]) -> list[list[Span]]:
    """Divides the sequences into micro-batches, and returns each replica's.

    Replicas run theirs in rounds, and a round takes as long as its dearest, so those of like cost share one. Within
    it, the dearest goes to the replica that has had the least.
    """
    shares: list[list[Span]] = [[] for _ in range(replicas)]
    totals, costs = [0.0] * replicas, {span: cost(span) for span in _even_spans(spans, budget, replicas)}
    for dealt in itertools.batched(sorted(costs, key=costs.__getitem__, reverse=True), replicas):
        for taker, span in zip(sorted(range(replicas), key=totals.__getitem__), dealt, strict=False):
            shares[taker].append(span)
            totals[taker] += costs[span]
    return shares


def _even_spans(spans: Spans, budget: int, replicas: int) -> list[Span]:
    """Divides the sequences so that the last round is full.

    It takes the least budget that needs no more rounds, unless repeating the shared prefixes makes that slower.
    """

    def rounds(division: Sequence[Span]) -> int:
        return math.ceil(len(division) / replicas)

    def duration(division: Sequence[Span]) -> int:
        return sum(sorted(map(spans.size, division), reverse=True)[::replicas])

    full, budgets = list(spans.within(budget)), [*range(0, budget, 1 + budget // BUDGET_STEPS), budget]
    least = bisect.bisect_left(budgets, True, key=lambda size: rounds([*spans.within(size)]) <= rounds(full))
    return min(full, list(spans.within(budgets[least])), key=duration)
