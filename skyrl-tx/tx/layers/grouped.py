"""A matrix product in which each run of rows has a weight of its own: an adapter's, or an expert's.

`jax.lax.ragged_dot` computes every row with every weight on a CPU. This visits only the tiles that a group touches.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Groups(NamedTuple):
    """The range of rows that each weight applies to.

    Group g is the rows from starts[g] to ends[g]. A row in no group gives zeros.
    """

    starts: Array
    ends: Array

    @classmethod
    def of(cls, sorted_keys: Array, keys: Array) -> "Groups":
        return cls((sorted_keys < keys[:, None]).sum(1), (sorted_keys <= keys[:, None]).sum(1))


@jax.custom_vjp
def grouped_project(x: Array, weights: Array, groups: Groups) -> Array:
    """Multiplies each row of `x` [rows, in] by its group's matrix in `weights` [groups, in, out]."""
    if 4 * len(weights) <= len(x) <= 16 * len(weights):
        return _all_at_once(x, weights, groups)
    return _by_rows(jnp.matmul, x, weights, groups, weights.shape[2])


def _forward(x: Array, weights: Array, groups: Groups) -> tuple[Array, tuple[Array, Array, Groups]]:
    return grouped_project(x, weights, groups), (x, weights, groups)


def _backward(saved: tuple[Array, Array, Groups], dy: Array) -> tuple[Array, Array, None]:
    x, weights, groups = saved

    def add(total: Array, group: Array, at: Array, inside: Array) -> Array:
        left, right = (jnp.where(inside, lax.dynamic_slice_in_dim(each, at, len(inside)), 0) for each in (x, dy))
        return lax.dynamic_update_index_in_dim(total, total[group] + left.T @ right, group, 0)

    dx = _by_rows(lambda rows, weight: rows @ weight.T, dy, weights, groups, x.shape[1])
    return dx, _over_tiles(add, jnp.zeros_like(weights), groups, len(x)), None


grouped_project.defvjp(_forward, _backward)


def _all_at_once(x: Array, weights: Array, groups: Groups) -> Array:
    """Computes the grouped product with a tile of every group in each matrix product.

    With a few rows a group, as in decoding, that saves copying each weight.
    """
    size = len(x) // len(weights)

    def step(tile: Array, out: Array) -> Array:
        index = groups.starts[:, None] + tile * size + jnp.arange(size)
        inside = jnp.where(index < groups.ends[:, None], index, len(x))
        return out.at[inside].set(x.at[index].get(mode="clip") @ weights, mode="drop")

    tiles = ((groups.ends - groups.starts).max() + size - 1) // size
    return lax.fori_loop(0, tiles, step, jnp.zeros((len(x), weights.shape[2]), x.dtype))


def _by_rows(product: Callable[[Array, Array], Array], x: Array, weights: Array, groups: Groups, width: int) -> Array:
    def write(out: Array, group: Array, at: Array, inside: Array) -> Array:
        tile, before = (lax.dynamic_slice_in_dim(each, at, len(inside)) for each in (x, out))
        return lax.dynamic_update_slice_in_dim(out, jnp.where(inside, product(tile, weights[group]), before), at, 0)

    return _over_tiles(write, jnp.zeros((len(x), width), x.dtype), groups, len(x))


def _over_tiles(visit: Callable[[Array, Array, Array, Array], Array], value: Array, groups: Groups, rows: int) -> Array:
    size = min(rows, 128, max(8, rows // len(groups.starts)))
    counts = (groups.ends - groups.starts + size - 1) // size
    until = jnp.cumsum(counts)

    def step(tile: Array, value: Array) -> Array:
        group = (until <= tile).sum()
        first = groups.starts[group] + (tile - until[group] + counts[group]) * size
        at = jnp.minimum(first, rows - size)
        index = at + jnp.arange(size)
        return visit(value, group, at, ((index >= first) & (index < groups.ends[group]))[:, None])

    return lax.fori_loop(0, until[-1], step, value)
