"""A tree on its way through one rank's layers."""

from dataclasses import dataclass, field

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from skyrl_train.learners.passes import Found
from skyrl_train.learners.tree_piece import Piece
from skyrl_train.models.router_loss import RouterLoss


@dataclass(kw_only=True)
class MicroBatch(PackedSeqParams):
    """Given as `packed_seq_params`, which reaches each layer's attention and router, when it is recomputed too."""

    piece: Piece  # the nodes that this rank has between the layers
    ids: Tensor  # the nodes that it shares with its tensor-parallel ranks
    rotation: tuple[Tensor, Tensor]  # their cosines and sines
    found: Found
    router: RouterLoss | None
    counted: set[int] = field(default_factory=set)  # the layers whose part of that loss is in `found`
