"""Says where a model's weights and a tree's nodes are. Here all is in one process; `fsdp/` spreads them over ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Int64
from numpy.typing import NDArray
from torch import Tensor

from skyrl_gym.pictures import FIRST_PICTURE_ID
from skyrl_train.checkpoints.shards import Shard
from skyrl_train.learners.passes import Replicas
from skyrl_train.models.sight import Shown
from skyrl_train.models.tree_attention import Kernel, TreeLayout
from skyrl_train.packing import Ints, Support, Tree


@dataclass(frozen=True)
class MicroBatch:
    """One call's part of a tree, as tensors for the model.

    A rank embeds and scores its `own` nodes. Its attention gets `seen`, which are more under tensor parallelism.
    """

    layout: Any  # a `TreeLayout`, or None if `ids` and `positions` are a batch of plain rows
    targets: Int64[Tensor, " edges"]  # in host memory
    ids: Int64[Tensor, " own"]
    positions: Int64[Tensor, " seen"]
    uses: Int64[Tensor, " own"]
    predictors: Int64[Tensor, " rows"]  # the own nodes that an edge leaves
    rows: Int64[Tensor, " edges"]
    labels: Int64[Tensor, " edges"]
    support: Support | None = None  # of each edge
    routes: Int64[Tensor, "own layers top_k"] | None = None
    shown: Shown | None = None  # takes the place of `ids`, if those hold a picture

    @classmethod
    def of(cls, tree: Tree, layout: TreeLayout, own: slice, seen: slice) -> "MicroBatch":
        edges = slice(*np.searchsorted(tree.edge_nodes, [own.start, own.stop]))
        predictors, rows = np.unique(tree.edge_nodes[edges] - own.start, return_inverse=True)
        arrays = (tree.ids[own], tree.positions[seen], tree.uses[own], predictors, rows, tree.edge_labels[edges])
        tensors: list[Any] = [torch.from_numpy(array).to(layout.device) for array in arrays]
        batch = cls(layout, torch.from_numpy(tree.edge_targets[edges]), *tensors)
        if tree.pictures:  # no model that sees divides a tree among ranks
            ends = [run.end for run in tree.runs for _ in range(run.start, run.stop)]
            shown = Shown([tree.tokens(np.arange(len(tree)))], torch.from_numpy(tree.positions)[None], ends=ends)
            batch = replace(batch, shown=shown)
        return batch._with_traces(tree, np.arange(edges.start, edges.stop), np.arange(own.start, own.stop))

    @classmethod
    def of_rows(
        cls, tree: Tree, rows: list[Ints], owned: NDArray[np.bool_], device: torch.device, shift: int = 0
    ) -> "MicroBatch":
        """A batch of runs of nodes, padded on the right. Earlier pictures may `shift` their positions.

        A node may be repeated, and only its first copy is scored: `owned` marks those that have had one.
        """
        width = max(len(rows[0]), 2)  # for one token, recurrent layers write into their state in place
        padded, uses = np.zeros((2, len(rows), width), dtype=np.int64)
        place = np.full(len(tree), -1)
        for at, nodes in enumerate(rows):
            fresh = np.flatnonzero(~owned[nodes])
            padded[at] = np.pad(nodes, (0, width - len(nodes)), mode="edge")
            uses[at, fresh], place[nodes[fresh]], owned[nodes] = tree.uses[nodes[fresh]], at * width + fresh, True
        edges = np.flatnonzero(place[tree.edge_nodes] >= 0)
        edges = edges[np.argsort(place[tree.edge_nodes[edges]], kind="stable")]
        predictors, edge_rows = np.unique(place[tree.edge_nodes[edges]], return_inverse=True)
        depth = int(tree.positions[rows[0][0]])
        positions = np.tile(depth + shift + np.arange(width), (len(rows), 1))
        arrays = (tree.ids[padded], positions, uses.ravel(), predictors, edge_rows, tree.edge_labels[edges])
        tensors: list[Any] = [torch.from_numpy(array).to(device) for array in arrays]
        batch = cls(None, torch.from_numpy(tree.edge_targets[edges]), *tensors)
        if tree.ids[padded].max() >= FIRST_PICTURE_ID:
            batch = replace(batch, shown=Shown([*map(tree.tokens, padded)], torch.from_numpy(positions), depth))
        return batch._with_traces(tree, edges, padded.ravel())

    def _with_traces(self, tree: Tree, edges: Ints, nodes: Ints) -> "MicroBatch":
        routes = None if tree.routes is None else torch.from_numpy(tree.routes[nodes]).to(self.ids.device, torch.int64)
        return replace(self, support=tree.edge_support and tree.edge_support.take(edges), routes=routes)


class Sharding:
    replicas = Replicas()

    def __init__(self, device: torch.device) -> None:
        self.device = device  # that computes

    def micro_batch(self, tree: Tree, kernel: Kernel) -> MicroBatch:
        """This rank's part of a tree."""
        nodes = slice(0, len(tree))
        return MicroBatch.of(tree, TreeLayout(tree.runs, self.device, kernel), nodes, nodes)

    def run[Result](self, forward: Callable[[], Result]) -> Result:
        """Runs a forward pass. Any use of the weights, the head's included, happens in here."""
        return forward()

    def end_pass(self) -> None:
        """Lets go of what only a pass needs."""

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's share of a parameter or its gradient, in the same memory."""
        return tensor.detach()

    def whole(self, name: str, local: Tensor) -> Tensor:
        """Joins the shares of a tensor that is divided like this parameter."""
        return local

    def shard(self, name: str, local: Tensor, *, once: bool = False) -> Shard:
        """Says where such a share lies in the whole. With `once`, ranks that have the same share divide it."""
        return Shard((0,) * local.dim(), local)

    def finish_gradients(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Completes this rank's shares of the gradients, and returns the norm of the whole."""
        return torch.nn.utils.get_total_norm(gradients.values())
