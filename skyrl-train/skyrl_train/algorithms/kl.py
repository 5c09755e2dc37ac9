"""The KL divergence of the policy from the reference, estimated from sampled tokens, and its coefficient."""

from torch import Tensor

from skyrl_train.config.algorithm import KlControlConfig


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, form: str) -> Tensor:
    """Estimates the KL divergence at each token.

    k1, k2 and k3 are those of Schulman 2020, "Approximating KL Divergence".
    """
    log_ratio = logprobs - ref_logprobs
    if form == "k1":
        # Its own gradient ignores the reference and averages to zero. It takes k2's, which is the true KL's.
        square = log_ratio.square() / 2
        return log_ratio.detach() + (square - square.detach())
    if form == "k2":
        return log_ratio.square() / 2
    if form == "k3":
        bounded = log_ratio.clamp(min=-20)
        return (-bounded).expm1() + bounded
    return log_ratio.abs()


def adapt_coefficient(coefficient: float, kl: float, episodes: int, config: KlControlConfig) -> float:
    """Moves the KL coefficient so that the KL nears its target.

    Ziegler et al. 2019, "Fine-Tuning Language Models from Human Preferences".
    """
    if config.type == "fixed":
        return coefficient
    error = min(max(kl / config.kl_target - 1, -0.2), 0.2)
    return coefficient * (1 + error * min(episodes / config.horizon, 1))
