"""Defines a policy loss as one term for each sampled token, and each token's share of the mini-batch's loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from skyrl_train.algorithms.corrections import corrects, token_corrections
from skyrl_train.algorithms.registry import Registry
from skyrl_train.config import AlgorithmConfig


@dataclass(frozen=True)
class LossInputs:
    """What a loss gets: some of a mini-batch's sampled tokens, in no set order.

    A token's term must depend on that token alone.
    """

    logprobs: Float[Tensor, " tokens"]  # the policy's; with `entropy`, the only input with a gradient
    old_logprobs: Float[Tensor, " tokens"]  # the policy's before this batch's updates
    sampler_logprobs: Float[Tensor, " tokens"]
    advantages: Float[Tensor, " tokens"]
    ref_logprobs: Float[Tensor, " tokens"] | None = None  # if the run has a reference
    figures: Float[Tensor, "tokens ..."] | None = None  # if the loss registered a function for them
    entropy: Float[Tensor, " tokens"] | None = None  # of the policy where it drew each token; see `needs_entropy`


@dataclass(frozen=True)
class LossTerms:
    loss: Float[Tensor, " tokens"]  # to be minimised
    clipped: Bool[Tensor, " tokens"] | None = None
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # a value for each token; the mean is `loss/<name>`


type Scope = Literal["sequence", "pair", "batch"]
type LossFunction = Callable[[LossInputs, AlgorithmConfig], LossTerms]
type FiguresFunction = Callable[[LossInputs, Int64[Tensor, " sequences"], AlgorithmConfig], Tensor]


@dataclass(frozen=True)
class PolicyLoss:
    uncorrected: LossFunction
    zero_without_advantage: bool
    figures: FiguresFunction | None
    scope: Scope
    holds_sampler_ratio: bool
    needs_entropy: bool

    def function(self, inputs: LossInputs, config: AlgorithmConfig) -> LossTerms:
        """Computes the loss with the config's corrections by token, which cost no pass of their own here."""
        terms, correction = self.uncorrected(inputs, config), config.off_policy_correction
        well_formed = isinstance(terms, LossTerms) and terms.loss.shape == inputs.logprobs.shape  # the caller tells
        if not well_formed or not corrects(correction):
            return terms
        weights = token_corrections(inputs.old_logprobs, inputs.sampler_logprobs, correction)
        return replace(terms, loss=terms.loss * weights)


POLICY_LOSSES = Registry[PolicyLoss]("trainer.algorithm.policy_loss_type")


def register_policy_loss[Function: LossFunction](
    name: str,
    *,
    zero_without_advantage: bool = False,
    figures: FiguresFunction | None = None,
    scope: Scope = "batch",
    holds_sampler_ratio: bool = False,
    needs_entropy: bool = False,
) -> Callable[[Function], Function]:
    """Registers a policy loss under `name`.

    With `zero_without_advantage`, the learner does not run sequences whose advantage is zero. With
    `holds_sampler_ratio`, the loss makes up for stale samples itself, and is not corrected for them again. With
    `needs_entropy`, `figures` gets the entropy as the loss does, and a learner that has none is refused at the start.

    A loss that needs more than its own token gives `figures`. That function gets the whole mini-batch in order,
    without a gradient, and each sequence's length; it returns a row for each token, which arrives as
    `inputs.figures`. A row may depend only on the token's `scope`. The narrower that is, the less often it is split
    among micro-batches, which costs a pass.
    """

    def register(function: Function) -> Function:
        POLICY_LOSSES.add(
            name,
            PolicyLoss(function, zero_without_advantage, figures, scope, holds_sampler_ratio, needs_entropy),
            function,
        )
        return function

    return register


def token_weights(
    lengths: Int64[Tensor, " sequences"], reduction: str, fixed_length: float | None = None
) -> Float[Tensor, " sequences"]:
    """The weight of one token of each sequence.

    It is computed for the whole mini-batch, so the loss is a plain weighted sum that no split can change.
    """
    if reduction == "token_mean":
        return torch.ones(len(lengths)) / lengths.sum().clamp(min=1)
    sequences = lengths.count_nonzero().clamp(min=1)
    if reduction == "sequence_mean":
        return 1 / (lengths.clamp(min=1) * sequences)
    if reduction == "pair_mean":
        return torch.full((len(lengths),), 2 / len(lengths))
    assert reduction == "seq_mean_token_sum_norm" and fixed_length is not None
    return torch.ones(len(lengths)) / (sequences * fixed_length)
