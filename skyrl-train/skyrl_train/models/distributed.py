"""Lets the ranks that hold one model work together: small collectives, agreeing on failures, and Ulysses."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor

from skyrl_train.error import CheckpointError, ConfigError, ModelError, TrainingError
from skyrl_train.models.tree_attention import Kernel, TreeLayout
from skyrl_train.packing import Segment

_RELAYED = (CheckpointError, ConfigError, ModelError, TrainingError, OSError, RuntimeError)


@dataclass(frozen=True)
class Ranks:
    """The ranks that work together: the default process group, or by default this process alone."""

    rank: int = 0
    count: int = 1

    @classmethod
    def world(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size())

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums a tensor over the ranks, in place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def most(self, *counts: int) -> list[int]:
        """The greatest of each count over the ranks."""
        greatest = torch.tensor(counts, dtype=torch.int64)
        if self.count > 1:
            dist.all_reduce(greatest, dist.ReduceOp.MAX)
        return greatest.tolist()

    def gather(self, mapping: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's mapping, sent as JSON. If all are empty, nothing more than their sizes is sent."""
        if self.count == 1:
            return [mapping]
        text = json.dumps(mapping).encode() if mapping else b""
        if not (longest := self.most(len(text))[0]):
            return [{}] * self.count
        texts = torch.zeros(self.count, longest, dtype=torch.uint8)
        texts[self.rank] = torch.tensor(list((text or b"{}").ljust(longest)), dtype=torch.uint8)
        return [json.loads(row.numpy().tobytes()) for row in self.sum(texts)]

    def first(self, data: bytes) -> tuple[int, bytes] | None:
        """The first rank that has any bytes, and those."""
        if not (from_the_end := self.most(self.count - self.rank if data else 0)[0]):
            return None
        first = self.count - from_the_end
        [size] = self.most(len(data) if self.rank == first else 0)
        sent = torch.frombuffer(bytearray(data if self.rank == first else size), dtype=torch.uint8)
        if self.count > 1:
            dist.broadcast(sent, first)
        return first, sent.numpy().tobytes()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Makes the ranks fail together: if the block raises on one, it raises on all.

        The block must hold no collective after what can fail.
        """
        try:
            yield
        except Exception as error:
            self._first_failure(error)
            raise
        if failure := self._first_failure(None):
            raise failure

    def _first_failure(self, error: Exception | None) -> Exception | None:
        kind = next((at for at, kind in enumerate(_RELAYED) if isinstance(error, kind)), -1)
        report = b"" if error is None else json.dumps([kind, str(error)]).encode()
        if self.count == 1 or (found := self.first(report)) is None:
            return None
        kind, message = json.loads(found[1])
        return _RELAYED[kind](f"{message} (on rank {found[0]})")


ALONE = Ranks()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, received = group, torch.empty_like(parts := parts.contiguous())
        dist.all_to_all_single(received, parts, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None


class UlyssesLayout(TreeLayout):
    """Runs tree attention under Ulysses sequence parallelism.

    Each rank has an equal slice of the nodes, in order, and trades them for all nodes of a slice of the heads.
    """

    def __init__(
        self, runs: Sequence[Segment], device: torch.device, kernel: Kernel | None, group: dist.ProcessGroup
    ) -> None:
        super().__init__(runs, device, kernel)
        self._group = group

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Float[Tensor, "1 heads nodes dim"]:
        ranks, (_, heads, nodes, dim) = self._group.size(), query.shape
        if (copies := ranks // math.gcd(ranks, key.shape[1])) > 1:  # too few key heads to divide
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        out = super().attend(self._by_heads(query), self._by_heads(key), self._by_heads(value), scale)
        received = _AllToAll.apply(out[0].transpose(0, 1), self._group).view(ranks, nodes, heads // ranks, dim)
        return received.transpose(0, 1).reshape(1, nodes, heads, dim).transpose(1, 2)

    def _by_heads(self, part: Tensor) -> Tensor:
        sent = part[0].unflatten(0, (self._group.size(), -1)).transpose(1, 2)  # [ranks, nodes, heads, dim]
        return _AllToAll.apply(sent, self._group).flatten(0, 1).transpose(0, 1)[None]
