"""The processes that hold one model together, and what they tell each other from host memory."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from skyrl_train.error import CheckpointError, ConfigError, ModelError, TrainingError

_RELAYED = (CheckpointError, ConfigError, ModelError, TrainingError, OSError, RuntimeError)


@dataclass(frozen=True)
class Ranks:
    """The default process group, or by default this process alone."""

    rank: int = 0
    count: int = 1

    @classmethod
    def world(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size())

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all. It must hold no collective after what can fail."""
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
        sizes = torch.zeros(self.count, dtype=torch.int64)
        sizes[self.rank] = len(report)
        if self.count == 1 or not self.sum(sizes).any():
            return None
        first = int(sizes.nonzero()[0])
        sent = torch.tensor(list(report) if self.rank == first else [0] * int(sizes[first]), dtype=torch.uint8)
        dist.broadcast(sent, first)
        kind, message = json.loads(sent.numpy().tobytes())
        return _RELAYED[kind](f"{message} (on rank {first})")


ALONE = Ranks()
