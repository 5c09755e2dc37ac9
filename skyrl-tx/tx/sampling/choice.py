"""Chooses tokens from logits, and scores given ones, on the device. Nothing as wide as the vocabulary leaves it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tx.buckets import power_of_two
from tx.sampling.params import STABILITY_TOKENS, SampleParams

BLOCK = 128  # tokens


@jax.tree_util.register_static
@dataclass(frozen=True)
class Needs:
    """What some row of a batch asks for. Each value has a program of its own."""

    truncation: bool
    likeliest: int  # tokens to report


class Rules(NamedTuple):
    """How each row of a batch chooses its token."""

    temperature: Any  # [rows], as are the next two
    top_k: Any
    top_p: Any
    uniforms: Any  # [rows, 2]
    needs: Needs

    @classmethod
    def of(cls, params: Sequence[SampleParams], uniforms: np.ndarray) -> "Rules":
        table = np.array([(min(each.temperature, 1e30), each.top_k, each.top_p) for each in params], np.float32)
        wanted = max(max(each.topk_sample_logprobs, STABILITY_TOKENS * each.record_stability_info) for each in params)
        needs = Needs(any(each.top_k or each.top_p < 1 for each in params), width_for(wanted))
        return cls(table[:, 0], table[:, 1], table[:, 2], uniforms, needs)


class Choice(NamedTuple):
    """A chosen token with its logprob, and the likeliest tokens, best first. In a batch, each has a leading axis."""

    token: Any
    logprob: Any  # the model's own; not finite if a logit is not
    top_ids: Any
    top_logprobs: Any
    top_shares: Any  # the probabilities that the token was really drawn with


def width_for(likeliest: int) -> int:
    return likeliest and power_of_two(likeliest, STABILITY_TOKENS)


@jax.jit
def choose(logits: Array, rules: Rules) -> Choice:
    best = logits.max(-1, keepdims=True)
    log_total = best + jnp.log(jnp.exp(logits - best).sum(-1, keepdims=True))
    weights = jnp.exp((logits - best) / jnp.maximum(rules.temperature, 1e-30)[:, None])
    if rules.needs.truncation:  # after the temperature: top-k, and then top-p
        weights = _heaviest(weights, jnp.ones_like(weights), rules.top_k, rules.top_k > 0)
        weights = _heaviest(weights, weights, rules.top_p * weights.sum(-1), rules.top_p < 1)
    # A running sum over the whole vocabulary would be slow and inexact, so a block of tokens is drawn first.
    blocks = jnp.pad(weights, ((0, 0), (0, -weights.shape[1] % BLOCK))).reshape(len(weights), -1, BLOCK)
    greedy, rows = rules.temperature[:, None] == 0, jnp.arange(len(logits))
    uniforms = jnp.where(greedy, 0, rules.uniforms)  # which takes the first of the best
    block = _draw(sums := blocks.sum(-1), uniforms[:, 0])
    token = block * BLOCK + _draw(blocks[rows, block], uniforms[:, 1])
    top, ids = _likeliest(logits, rules.needs.likeliest)
    shares = jnp.take_along_axis(weights, ids, 1) / sums.sum(-1, keepdims=True)
    shares = jnp.where(greedy, ids == token[:, None], shares)
    return Choice(token, logits[rows, token] - log_total[:, 0], ids, top - log_total, shares)


@functools.partial(jax.jit, static_argnums=2)
def score(logits: Array, targets: Array, likeliest: int) -> tuple[Array, Array, Array]:
    """Returns the logprobs of `targets` [rows, K], and the ids and logprobs of the `likeliest` tokens."""
    log_total, (top, ids) = jax.nn.logsumexp(logits, -1, keepdims=True), _likeliest(logits, likeliest)
    return jnp.take_along_axis(logits, targets, 1) - log_total, ids, top - log_total


def _likeliest(logits: Array, count: int) -> tuple[Array, Array]:
    if not count:
        return logits[:, :0], jnp.zeros((len(logits), 0), jnp.int32)
    top, ids = lax.top_k(logits, min(count, logits.shape[1]))
    return top, ids


def _heaviest(weights: Array, masses: Array, goal: Array, applies: Array) -> Array:
    """Keeps the fewest of the heaviest tokens whose masses reach `goal`, with any that tie with the last.

    It finds the cut a bit at a time, which needs no sorting: floats from 0 to 1 are in the order of their 30 bits.
    """
    bits = lax.bitcast_convert_type(weights, jnp.int32)

    def step(at: Array, cut: Array) -> Array:
        higher = cut | 1 << (29 - at)
        mass = jnp.where(bits >= higher[:, None], masses, 0).sum(-1)
        return jnp.where((mass >= goal) & (mass > 0), higher, cut)

    cut = lax.fori_loop(0, 30, step, jnp.zeros(len(weights), jnp.int32))
    return jnp.where(bits >= jnp.where(applies, cut, 0)[:, None], weights, 0)


def _draw(weights: Array, uniform: Array) -> Array:
    """Inverts each row's cumulative distribution at `uniform`. However the sums round, a weight of 0 is not drawn."""
    sums, index = jnp.cumsum(weights, -1), jnp.arange(weights.shape[1])
    last = jnp.where(weights > 0, index, 0).max(-1, keepdims=True)
    return jnp.where((sums > uniform[:, None] * sums[:, -1:]) & (weights > 0), index, last).min(-1)
