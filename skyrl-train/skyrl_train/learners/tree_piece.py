"""The nodes of a tree that one rank runs, as tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int64
from torch import Tensor

from skyrl_train.models.tree_attention import TreeLayout
from skyrl_train.packing.tree import Tree


@dataclass(frozen=True)
class Piece:
    """A rank embeds and scores its `own` nodes. Its attention and MLPs get `seen`, more under tensor parallelism."""

    layout: TreeLayout
    targets: Int64[Tensor, " edges"]  # in host memory
    ids: Int64[Tensor, " own"]
    positions: Int64[Tensor, " seen"]
    uses: Int64[Tensor, " seen"]  # 0 for another rank's node
    predictors: Int64[Tensor, " rows"]  # the own nodes that an edge leaves
    rows: Int64[Tensor, " edges"]
    labels: Int64[Tensor, " edges"]

    @classmethod
    def of(cls, tree: Tree, layout: TreeLayout, own: slice, seen: slice) -> "Piece":
        edges = slice(*np.searchsorted(tree.edge_nodes, [own.start, own.stop]))
        predictors, rows = np.unique(tree.edge_nodes[edges] - own.start, return_inverse=True)
        uses = np.pad(tree.uses[own], (own.start - seen.start, seen.stop - own.stop))
        arrays = (tree.ids[own], tree.positions[seen], uses, predictors, rows, tree.edge_labels[edges])
        tensors = [torch.from_numpy(array).to(layout.device) for array in arrays]
        return cls(layout, torch.from_numpy(tree.edge_targets[edges]), *tensors)
