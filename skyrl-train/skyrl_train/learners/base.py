"""The `Learner` interface, and what goes in and out of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path as Folder
from typing import Protocol

from jaxtyping import Float
from torch import Tensor

from skyrl_train.config import AlgorithmConfig
from skyrl_train.packing.tree import Path

type PerTarget = Float[Tensor, " targets"]


@dataclass(frozen=True)
class Example:
    """One sequence as a loss sees it. The tensors have an entry for each target, path after path."""

    paths: Sequence[Path]
    advantages: PerTarget
    sampler_logprobs: PerTarget | None = None  # None: as the old ones
    old_logprobs: PerTarget | None = None  # None: the weights have not moved since sampling
    ref_logprobs: PerTarget | None = None
    corrections: PerTarget | None = None  # weights on the policy loss's terms
    old_values: PerTarget | None = None  # for a critic
    value_targets: PerTarget | None = None

    def __len__(self) -> int:
        return len(self.advantages)

    def by_path(self) -> list["Example"]:
        """An example for each path."""
        sizes = [len(path.targets) for path in self.paths]
        tensors = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        parts = {name: tensor.split(sizes) for name, tensor in tensors.items() if tensor is not None}
        return [
            Example([path], **{name: part[at] for name, part in parts.items()}) for at, path in enumerate(self.paths)
        ]


@dataclass(frozen=True)
class Objective:
    loss: str
    reduction: str
    algorithm: AlgorithmConfig  # the loss's settings
    temperature: float = 1.0
    kl_coef: float = 0.0
    entropy_coef: float = 0.0


@dataclass(frozen=True)
class Pass:
    """What a pass over some examples found."""

    scores: list[PerTarget | None]  # logprobs, or a critic's values; None for an example with no gradient to give
    computed: int  # tokens through the model
    flops: int
    entropy: float | None = 0.0  # summed over the targets that were run; None: not known
    loss: float = 0.0
    clipped: int = 0  # targets


class Scorer(Protocol):
    def forward(self, examples: Sequence[Example], temperature: float) -> Pass:
        """Scores every example, without a gradient."""
        ...


class Trainable(Scorer, Protocol):
    """Takes whole mini-batches. Packing and micro-batches are its own business, and never change the result."""

    updates: int  # optimizer steps, since it was made

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> Pass:
        """Adds the gradient of the mini-batch's loss to the one held."""
        ...

    def optim_step(self, lr: float) -> float | None:
        """Applies and clears the gradient. Returns its norm before clipping, if that is known.

        If that is not finite, the gradient is only cleared.
        """
        ...

    def save(self, folder: Folder) -> None:
        """Writes the trained weights and the optimizer's state."""
        ...

    def load(self, folder: Folder) -> None: ...


class Learner(Trainable, Protocol):
    """The policy's."""

    def weights(self) -> Mapping[str, Tensor]:
        """By their names in transformers, with any adapter merged. They are live, so an engine copies them."""
        ...

    def export(self, folder: Folder) -> None:
        """Writes a model that transformers loads."""
        ...
