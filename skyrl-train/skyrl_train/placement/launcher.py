"""The `Launcher` interface: starting a program on the devices that were set aside for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Command:
    """`{python}` in a word or a value stands for the node's interpreter, `{host}` and `{port}` for where to listen."""

    words: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)  # on top of the node's
    files: Mapping[str, str] = field(default_factory=dict)  # texts that it finds under these names in `{folder}`


class Process(Protocol):
    @property
    def url(self) -> str:
        """`http://{host}:{port}`."""
        ...

    def ended(self) -> str | None:
        """How it ended, with its name and the last of its output. None while it runs."""
        ...


class Launcher(Protocol):
    """What it started ends when it is closed, and when this process dies."""

    key: str  # that the servers which it starts must ask for
    colocated: bool  # whether the engines are on the learner's devices, and so must sleep while it works

    def start_engine(self, index: int, command: Command) -> Process:
        """Returns at once. The engine sees only its own GPUs."""
        ...
