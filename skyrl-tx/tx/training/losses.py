"""Tinker's losses. Each gives its terms, which are summed, and their derivative in the logprobs.

p is [tokens, K]: the logprobs of each token's targets. q is `logprobs`, the sampler's, and A is `advantages`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

type Columns = Mapping[str, np.ndarray]  # each [tokens, 1] or [tokens, K]
type Config = Mapping[str, float]
type Terms = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Loss:
    terms: Callable[[np.ndarray, Columns, Config], Terms]
    inputs: tuple[str, ...]
    defaults: Config = field(default_factory=dict)
    whole_sequences: bool = False  # it must be given one whole sequence at a time


def cross_entropy(p: np.ndarray, columns: Columns, config: Config) -> Terms:
    return -columns["weights"] * p, -columns["weights"]


def importance_sampling(p: np.ndarray, columns: Columns, config: Config) -> Terms:
    terms = -_ratio(p, columns) * columns["advantages"]
    return terms, terms


def ppo(p: np.ndarray, columns: Columns, config: Config) -> Terms:
    """PPO's clipped surrogate loss (Schulman et al. 2017)."""
    return _clipped(_ratio(p, columns), columns["advantages"], config)


def cispo(p: np.ndarray, columns: Columns, config: Config) -> Terms:
    """CISPO: the policy gradient, weighted by a clipped importance ratio that is held constant (MiniMax-M1, 2025)."""
    slope = -_clip(_ratio(p, columns), config) * columns["advantages"]
    return slope * p, slope


def gspo(p: np.ndarray, columns: Columns, config: Config) -> Terms:
    """GSPO: PPO on one ratio for the sequence, the geometric mean of its tokens' ratios (Zheng et al. 2025)."""
    shares = columns["sequence_ratio_mask"] / (columns["sequence_ratio_mask"].sum() or 1)
    terms, slopes = _clipped(np.exp((shares * (p - columns["logprobs"])).sum()), columns["advantages"], config)
    return terms, slopes.sum() * shares


def dro(p: np.ndarray, columns: Columns, config: Config) -> Terms:
    """DRO: the policy gradient plus a quadratic penalty on drift from the sampler (Richemond et al. 2024)."""
    drift = p - columns["logprobs"]
    return -p * columns["advantages"] + config["beta"] * drift**2 / 2, config["beta"] * drift - columns["advantages"]


def stable_reinforce(p: np.ndarray, columns: Columns, config: Config) -> Terms:
    """REINFORCE less the score that the sampler expects (score centering, Marek and Ryabinin 2026).

    Column 0 of p is the sampled token's. The rest are the sampler's likeliest tokens, to which it gave `head`. Its
    tail is taken to be the policy's times a constant. The policy expects a score of zero, so the tail drops out.
    """
    head, ours = columns["head"][:, 1:], np.exp(p[:, 1:]) * columns["in_head"][:, 1:]
    tails = [np.maximum(1 - each.sum(1, keepdims=True), 1e-6) for each in (head, ours)]
    centred = np.concatenate([np.ones_like(p[:, :1]), tails[0] / tails[1] * ours - head], axis=1)
    slope = -columns["advantages"] * centred
    return slope * p, slope


def _ratio(p: np.ndarray, columns: Columns) -> np.ndarray:
    """The importance ratio exp(p - q). It is 1 where the advantage is 0, so that a placeholder in q cannot overflow."""
    return np.exp(np.where(columns["advantages"] == 0, 0, p - columns["logprobs"]))


def _clip(ratio: np.ndarray, config: Config) -> np.ndarray:
    return np.clip(ratio, config["clip_low_threshold"], config["clip_high_threshold"])


def _clipped(ratio: np.ndarray, advantages: np.ndarray, config: Config) -> Terms:
    free, held = -ratio * advantages, -_clip(ratio, config) * advantages
    return np.maximum(free, held), np.where(free >= held, free, 0)


_POLICY = ("logprobs", "advantages")
_PPO_CLIP = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}

LOSSES = {
    "cross_entropy": Loss(cross_entropy, ("weights",)),
    "importance_sampling": Loss(importance_sampling, _POLICY),
    "ppo": Loss(ppo, _POLICY, _PPO_CLIP),
    "cispo": Loss(cispo, _POLICY, {"clip_low_threshold": 0.0, "clip_high_threshold": 4.0}),
    "gspo": Loss(gspo, (*_POLICY, "sequence_ratio_mask"), _PPO_CLIP, whole_sequences=True),
    "dro": Loss(dro, _POLICY, {"beta": 0.05}),
    "stable_reinforce": Loss(stable_reinforce, ("advantages",)),
}
