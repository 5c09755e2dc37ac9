"""Defines the `Learner` interface, and what goes in and out of it."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import PrefixSharing
from skyrl_train.models.tree_attention import Kernel
from skyrl_train.models.vision import Vision
from skyrl_train.packing import TokenSequence

type PerTarget = Float[Tensor, " targets"]


@dataclass(frozen=True)
class Example:
    """One training example as a loss sees it. The tensors have an entry for each target, in the order of `paths`."""

    paths: Sequence[TokenSequence]
    advantages: PerTarget
    sampler_logprobs: PerTarget | None = None  # None: as the old ones
    old_logprobs: PerTarget | None = None  # None: the weights have not moved since sampling
    ref_logprobs: PerTarget | None = None
    corrections: PerTarget | None = None  # weights on the policy loss's terms
    old_values: PerTarget | None = None  # for a critic
    value_targets: PerTarget | None = None
    teacher_logprobs: PerTarget | None = None

    def __len__(self) -> int:
        return len(self.advantages)

    def by_path(self) -> list["Example"]:
        """Splits it into an example for each of its token sequences."""
        sizes = [len(path.targets) for path in self.paths]
        tensors = {column.name: getattr(self, column.name) for column in fields(self)[1:]}
        parts = {name: tensor.split(sizes) for name, tensor in tensors.items() if tensor is not None}
        return [
            Example([path], **{name: part[at] for name, part in parts.items()}) for at, path in enumerate(self.paths)
        ]


class Share(list[Example]):
    """One replica's part of a mini-batch, with what it cannot work out without the rest."""

    def __init__(
        self,
        examples: Iterable[Example],
        *,
        micro_batches: Sequence[int] = (),
        budget: int | None = None,
        weights: Float[Tensor, " examples"] | None = None,
        figures: Float[Tensor, "targets ..."] | None = None,
        wants_entropies: bool = False,
    ) -> None:
        super().__init__(examples)
        self.micro_batches = micro_batches  # how many examples in a row each has. Without any, the replica decides.
        self.budget = budget  # nodes in a tree
        self.weights = weights  # of one token of each example in the mini-batch's loss, if the pass has one
        self.figures = figures  # the loss's, if they depend on other shares
        self.wants_entropies = wants_entropies


@dataclass(frozen=True)
class Objective:
    loss: str
    reduction: str
    algorithm: AlgorithmConfig  # the loss's settings
    temperature: float = 1.0
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    teacher_coef: float = (
        0.0  # of the KL from the teacher: in the advantages, or exact if the examples lack its logprobs
    )


@dataclass(frozen=True)
class ForwardOutput:
    """The output of a pass over some examples: their scores, their loss and the work that it took."""

    scores: list[PerTarget | None]  # logprobs, or a critic's values; None for an example with no gradient to give
    computed: int  # tokens through the model
    flops: int
    entropy: float | None = 0.0  # summed over the targets that were run; None: not known
    loss: float = 0.0
    clipped: int = 0  # targets
    metrics: dict[str, float] = field(default_factory=dict)  # the loss's own, as means over the targets that were run
    teacher_kl: float | None = None  # likewise
    entropies: list[PerTarget | None] | None = None  # like the scores, if a `Share` wants them


@dataclass(frozen=True)
class Execution:
    """How a model is run. None of it changes the result, beyond rounding."""

    token_budget: int | None = None
    dtype: torch.dtype = torch.float32
    gradient_checkpointing: bool = False
    attention: Kernel | None = None  # None: the best that works
    prefix_sharing: PrefixSharing = "auto"
    checks: bool = False  # whether the first update compares a sequence with the stock forward pass
    vision: Vision | None = None  # what encodes its pictures

    def budget(self, device: torch.device, longest: int) -> int:
        """The most tokens in a micro-batch.

        The longest sequence must fit anyway, and without room beside it, sequences that share its prefix would have to
        repeat that prefix.
        """
        return self.token_budget or max(_usual_nodes(device), longest + _usual_nodes(device) // 2)

    def recomputes(self, device: torch.device, nodes: int) -> bool:
        """Whether the backward pass works out a tree's activations again. For a very long sequence it always does."""
        return self.gradient_checkpointing or nodes > self.kept_nodes(device)

    def kept_nodes(self, device: torch.device) -> int:
        """The size of the largest tree whose activations are kept, unless gradient checkpointing is asked for."""
        return max(self.token_budget or 0, 2 * _usual_nodes(device))


def _usual_nodes(device: torch.device) -> int:
    return 1536 if device.type == "cpu" else 8192


class Scorer(Protocol):
    def forward(self, examples: Sequence[Example], temperature: float) -> ForwardOutput:
        """Scores every example, without a gradient."""
        ...


class Trainable(Scorer, Protocol):
    """A model that can be trained, saved and loaded.

    It takes a whole mini-batch or, on a rank, its replica's `Share`. Packing and micro-batches never change the result.
    """

    updates: int  # optimizer steps, since it was made

    def forward_backward(self, examples: Sequence[Example], objective: Objective) -> ForwardOutput:
        """Adds the gradient of the mini-batch's loss to the one held."""
        ...

    def optim_step(self, lr: float) -> float | None:
        """Applies and clears the gradient. Returns its norm before clipping, if that is known.

        If that is not finite, the gradient is only cleared.
        """
        ...

    def save(self, folder: Path, *, background: bool = False) -> Future[None]:
        """Writes the trained weights and the optimizer's state, as they are now.

        In the `background` it may return before they are on the disk, which the future then tells.
        """
        ...

    def load(self, folder: Path) -> None: ...


class Learner(Trainable, Protocol):
    """The policy's learner: a `Trainable` that also gives its weights to the engines, and exports them."""

    def weights(self) -> Mapping[str, Tensor]:
        """The weights by their names in transformers, with any adapter merged.

        They are live, so an engine copies them.
        """
        ...

    def export(self, folder: Path) -> None:
        """Writes a model that transformers loads."""
        ...
