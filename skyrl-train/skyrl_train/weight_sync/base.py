"""The `WeightSync` interface, and the learner's and the engines' sides of it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from torch import Tensor

from skyrl_train.weight_sync.check import Held

type Message = dict[str, Any]  # JSON
type Send = Callable[[Message], Message]  # blocks while every rank's `Sender` carries out an order; rank 0 answers
type Files = Literal["full", "adapter", "delta"]


class WeightSync(Protocol):
    async def publish(self, version: int) -> dict[str, float]:
        """Gives the engines the learner's present weights, and returns metrics.

        Every request that starts after this uses them.
        """
        ...


class Source(Protocol):
    """What a rank's learner offers. On several ranks each read is a collective, so all ranks must make it."""

    def weights(self) -> Mapping[str, Tensor]: ...

    def export_adapter(self, folder: Path) -> None: ...


class Receiver(Protocol):
    """An engine's server, as a weight sync sees it. No token is drawn from weights that are partly old and partly new.

    A `bucket` has the `names`, `dtypes` and `shapes` of its tensors. A `group` is what `Sender` answers to `listen`.
    """

    url: str

    async def begin_update(self) -> None: ...

    async def load_files(self, kind: Files, folder: Path) -> None: ...

    async def join(self, group: Message) -> None: ...

    async def leave(self, group: Message) -> None: ...

    async def receive(self, group: Message, bucket: Message) -> None: ...

    async def open_handles(self, bucket: Message, shared: Sequence[Message]) -> None:
        """Takes a bucket through CUDA IPC. `shared` has what the learner's rank on each of the engine's GPUs shares."""
        ...

    async def finish_update(self, version: int) -> None: ...

    async def held(self) -> Held:
        """Digests of the weights that it samples with, or of the adapter if only that is sent."""
        ...


class Fleet(Protocol):
    """The engines that a sync is for."""

    @property
    def receivers(self) -> Sequence[Receiver]: ...

    def place_of(self, receiver: Receiver) -> int:
        """The engine's index, in the order of launching."""
        ...

    async def readmit(self) -> None:
        """Adds the lost engines that answer again. They get no request until a sync has reached them."""
        ...

    async def each(self, step: Callable[[Receiver], Awaitable[None]]) -> None:
        """Runs a step on every engine. It drops those for which the step fails, and raises if none is left."""
        ...

    def drop(self, receiver: Receiver, why: str) -> None: ...

    def published(self, version: int) -> None: ...
