"""The formulas of Tinker's losses. Each gives its terms, which are summed, and their derivative in the logprobs.

p is [tokens, K]: the logprobs of each token's targets. q is `logprobs`, the sampler's, and A is `advantages`. The
derivatives are written out, since autodiff gives NaN where a clipped ratio has overflowed.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

type Columns = Mapping[str, Array]  # each [tokens, 1] or [tokens, K]; `sequences` numbers each token's sequence
type Config = Mapping[str, float]
type Terms = tuple[Array, Array]


def cross_entropy(p: Array, columns: Columns, config: Config) -> Terms:
    return -columns["weights"] * p, -columns["weights"]


def importance_sampling(p: Array, columns: Columns, config: Config) -> Terms:
    terms = -_ratio(p, columns) * columns["advantages"]
    return terms, terms


def ppo(p: Array, columns: Columns, config: Config) -> Terms:
    """PPO's clipped surrogate loss (Schulman et al. 2017)."""
    return _clipped(_ratio(p, columns), columns["advantages"], config)


def cispo(p: Array, columns: Columns, config: Config) -> Terms:
    """CISPO: the policy gradient, weighted by a clipped importance ratio that is held constant (MiniMax-M1, 2025)."""
    slope = -_clip(_ratio(p, columns), config) * columns["advantages"]
    return slope * p, slope


def gspo(p: Array, columns: Columns, config: Config) -> Terms:
    """GSPO: PPO on one ratio for the sequence, the geometric mean of its tokens' ratios (Zheng et al. 2025)."""
    sequences, mask = columns["sequences"][:, 0], columns["sequence_ratio_mask"]

    def over_sequence(x: Array) -> Array:
        return jax.ops.segment_sum(x, sequences, len(p))[sequences]

    shares = mask / jnp.where((total := over_sequence(mask)) == 0, 1, total)
    terms, slopes = _clipped(jnp.exp(over_sequence(shares * (p - columns["logprobs"]))), columns["advantages"], config)
    return terms, over_sequence(slopes) * shares


def dro(p: Array, columns: Columns, config: Config) -> Terms:
    """DRO: the policy gradient plus a quadratic penalty on drift from the sampler (Richemond et al. 2024)."""
    drift = p - columns["logprobs"]
    return -p * columns["advantages"] + config["beta"] * drift**2 / 2, config["beta"] * drift - columns["advantages"]


def stable_reinforce(p: Array, columns: Columns, config: Config) -> Terms:
    """REINFORCE less the score that the sampler expects (score centering, Marek and Ryabinin 2026).

    Column 0 of p is the sampled token's. The rest are the sampler's likeliest tokens, to which it gave `head`. Its
    tail is taken to be the policy's times a constant. The policy expects a score of zero, so the tail drops out.
    """
    head, ours = columns["head"][:, 1:], jnp.exp(p[:, 1:]) * columns["in_head"][:, 1:]
    tails = [jnp.maximum(1 - each.sum(1, keepdims=True), 1e-6) for each in (head, ours)]
    centred = jnp.concatenate([jnp.ones_like(p[:, :1]), tails[0] / tails[1] * ours - head], axis=1)
    slope = -columns["advantages"] * centred
    return slope * p, slope


def _ratio(p: Array, columns: Columns) -> Array:
    """The importance ratio exp(p - q). It is 1 where the advantage is 0, so that a placeholder in q cannot overflow."""
    return jnp.exp(jnp.where(columns["advantages"] == 0, 0, p - columns["logprobs"]))


def _clip(ratio: Array, config: Config) -> Array:
    return jnp.clip(ratio, config["clip_low_threshold"], config["clip_high_threshold"])


def _clipped(ratio: Array, advantages: Array, config: Config) -> Terms:
    free, held = -ratio * advantages, -_clip(ratio, config) * advantages
    return jnp.maximum(free, held), jnp.where(free >= held, free, 0)


OBJECTIVES: dict[str, Callable[[Array, Columns, Config], Terms]] = {
    each.__name__: each for each in (cross_entropy, importance_sampling, ppo, cispo, gspo, dro, stable_reinforce)
}
