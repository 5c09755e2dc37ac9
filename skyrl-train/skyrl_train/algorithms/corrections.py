"""Weights that make up for a sampler that is not quite the policy."""

import math

from jaxtyping import Float
from torch import Tensor

from skyrl_train.config.algorithm import CorrectionConfig


def corrects(config: CorrectionConfig) -> bool:
    bands = (config.token_mask_is_threshold_low, config.token_mask_is_threshold_high, config.sequence_mask_metric)
    return config.tis_ratio_type is not None or any(band is not None for band in bands)


def by_sequence(config: CorrectionConfig) -> bool:
    """Whether a token's weight depends on other tokens."""
    return config.tis_ratio_type == "sequence" or config.sequence_mask_metric is not None


def token_corrections(
    old_logprobs: Float[Tensor, " tokens"], sampler_logprobs: Float[Tensor, " tokens"], config: CorrectionConfig
) -> Float[Tensor, " tokens"]:
    """The part of the correction that depends on each token alone."""
    ratios = (old_logprobs - sampler_logprobs).double().exp()
    weights = ratios.clamp(max=config.token_tis_ratio_clip_high) if config.tis_ratio_type == "token" else 1.0
    within = _within(ratios, config.token_mask_is_threshold_low, config.token_mask_is_threshold_high)
    return (weights * within).float()


def correction_weights(
    old_logprobs: Float[Tensor, " tokens"], sampler_logprobs: Float[Tensor, " tokens"], config: CorrectionConfig
) -> Float[Tensor, " tokens"]:
    """The off-policy correction's weight for each token of one sequence.

    Truncation and masks combine by multiplying.
    """
    log_ratios = (old_logprobs - sampler_logprobs).double()
    product, geometric = log_ratios.sum().exp(), log_ratios.mean().exp()
    weights = token_corrections(old_logprobs, sampler_logprobs, config).double()
    if config.tis_ratio_type == "sequence":
        weights *= product.clamp(max=config.sequence_tis_ratio_clip_high)
    if config.sequence_mask_metric == "product":
        weights *= _within(product, config.product_mask_low, config.product_mask_high)
    elif config.sequence_mask_metric == "geometric":
        weights *= _within(geometric, config.geo_mask_low, config.geo_mask_high)
    return weights.float()


def _within(ratio: Tensor, low: float | None, high: float | None) -> Tensor:
    return (ratio >= (low or 0)) & (ratio <= (high or math.inf))
