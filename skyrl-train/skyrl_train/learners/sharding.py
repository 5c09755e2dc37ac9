"""Where a model's weights and a tree's nodes are. This class has all in one process; `fsdp/` spreads them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from skyrl_train.learners.passes import Replicas
from skyrl_train.learners.tree_piece import Piece
from skyrl_train.models.tree_attention import Kernel, TreeLayout
from skyrl_train.packing.tree import Tree


class Sharding:
    replicas = Replicas()

    def __init__(self, device: torch.device) -> None:
        self.device = device  # that computes

    def piece(self, tree: Tree, kernel: Kernel) -> Piece:
        """This rank's part of a tree."""
        nodes = slice(0, len(tree))
        return Piece.of(tree, TreeLayout(tree.runs, self.device, kernel), nodes, nodes)

    def run[Result](self, forward: Callable[[], Result]) -> Result:
        """Any use of the weights, the head's included, happens in here."""
        return forward()

    def end_pass(self) -> None:
        """Lets go of what only a pass needs."""

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's share of a parameter or its gradient, in the same memory."""
        return tensor.detach()

    def shape(self, name: str, parameter: Tensor) -> torch.Size:
        """Of the whole parameter."""
        return parameter.shape

    def whole(self, name: str, local: Tensor) -> Tensor:
        """Joins the shares of a tensor that is divided like this parameter."""
        return local

    def share(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def finish_gradients(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Completes this rank's shares of them, and returns the norm of the whole."""
        return torch.nn.utils.get_total_norm(gradients.values())
