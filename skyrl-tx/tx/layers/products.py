"""Matrix products: with one weight, and with a weight for each run of rows, such as an adapter's or an expert's."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

FEW_ROWS = 64


def project(x: Array, weight: Array) -> Array:
    """Multiplies `x` [..., rows, in] by the transpose of `weight` [..., out, in]."""
    if x.shape[-2] > FEW_ROWS or x.shape[-2] % 8 or jax.default_backend() != "cpu":
        return jnp.einsum("...ti,...oi->...to", x, weight)
    # XLA's CPU kernels stream their left operand, and repack the right. The barriers keep the weight on the left.
    return lax.optimization_barrier(weight @ lax.optimization_barrier(x.mT)).mT


def group_sizes(keys: Array, groups: int) -> Array:
    return (keys == jnp.arange(groups)[:, None]).sum(1, dtype=jnp.int32)


@jax.custom_vjp
def grouped_project(x: Array, weights: Array, sizes: Array) -> Array:
    """Projects the first sizes[0] rows of `x` by weights[0], the next sizes[1] by weights[1], and so on.

    An accelerator has a ragged product. On a CPU that would multiply every row by every weight, so there a loop
    visits only the tiles of rows that each group touches.
    """
    return lax.platform_dependent(x, weights, sizes, cpu=_tiled, default=ragged_project)


def _forward(x: Array, weights: Array, sizes: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    return grouped_project(x, weights, sizes), (x, weights, sizes)


def _backward(saved: tuple[Array, Array, Array], dy: Array) -> tuple[Array, Array, None]:
    dx, gradient = lax.platform_dependent(*saved, dy, cpu=_tiled_backward, default=_ragged_backward)
    return dx, gradient, None


grouped_project.defvjp(_forward, _backward)


@jax.jit
def ragged_project(x: Array, weights: Array, sizes: Array) -> Array:
    return lax.ragged_dot_general(x, weights, sizes, lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0]))


@jax.jit
def _ragged_backward(x: Array, weights: Array, sizes: Array, dy: Array) -> tuple[Array, Array]:
    return jax.vjp(functools.partial(ragged_project, sizes=sizes), x, weights)[1](dy)


@jax.jit
def _tiled(x: Array, weights: Array, sizes: Array) -> Array:
    if 4 * len(weights) <= len(x) <= 16 * len(weights):
        return _all_at_once(x, weights, sizes)
    return _by_tiles(project, x, weights, sizes, weights.shape[1])


@jax.jit
def _tiled_backward(x: Array, weights: Array, sizes: Array, dy: Array) -> tuple[Array, Array]:
    tiles = _Tiles.of(sizes, len(x))

    def add(tile: Array, total: Array) -> Array:
        group, inside = _at(tiles.groups, tile), _at(tiles.inside, tile)[:, None]
        left, right = (jnp.where(inside, each.at[_at(tiles.rows, tile)].get(mode="clip"), 0) for each in (dy, x))
        return lax.dynamic_update_index_in_dim(total, _at(total, group) + left.T @ right, group, 0)

    dx = _by_tiles(jnp.matmul, dy, weights, sizes, x.shape[1])
    return dx, lax.fori_loop(0, tiles.count, add, jnp.zeros_like(weights))


class _Tiles(NamedTuple):
    """Covers each group's rows with tiles of one size, in order. A group's last tile runs over into later rows."""

    count: Array  # type: ignore[assignment]
    groups: Array  # [most tiles]
    rows: Array  # [most tiles, size]
    inside: Array  # likewise: whether the row is the group's

    @classmethod
    def of(cls, sizes: Array, rows: int) -> "_Tiles":
        size = min(rows, 128, max(8, rows // len(sizes)))
        counts, tiles = (sizes + size - 1) // size, jnp.arange(rows // size + min(len(sizes), rows))
        until, ends = jnp.cumsum(jnp.stack([counts, sizes]), 1)
        groups = jnp.minimum((until <= tiles[:, None]).sum(1), len(sizes) - 1)
        index = ((ends - sizes - (until - counts) * size)[groups] + tiles * size)[:, None] + jnp.arange(size)
        return cls(until[-1], groups, index, index < ends[groups, None])


def _by_tiles(product: Callable[[Array, Array], Array], x: Array, weights: Array, sizes: Array, width: int) -> Array:
    """Writes each tile's product whole. What runs over is overwritten by the next group, or cut off at the end."""
    tiles = _Tiles.of(sizes, len(x))

    def write(tile: Array, out: Array) -> Array:
        rows = _at(tiles.rows, tile)
        result = product(x.at[rows].get(mode="clip"), _at(weights, _at(tiles.groups, tile)))
        return lax.dynamic_update_slice_in_dim(out, result, rows[0], 0, allow_negative_indices=False)

    return lax.fori_loop(0, tiles.count, write, jnp.zeros((len(x) + tiles.rows.shape[1], width), x.dtype))[: len(x)]


def _all_at_once(x: Array, weights: Array, sizes: Array) -> Array:
    """Computes the grouped product with a tile of every group in each matrix product.

    With a few rows a group, as in decoding, that saves copying each weight.
    """
    size, ends = len(x) // len(weights), jnp.cumsum(sizes)
    group = (ends <= jnp.arange(len(x))[:, None]).sum(1)
    tiles, place = jnp.divmod(jnp.arange(len(x)) - (ends - sizes)[group], size)

    def step(tile: Array, out: Array) -> Array:
        index = (ends - sizes)[:, None] + tile * size + jnp.arange(size)
        return jnp.where((tiles == tile)[:, None], project(x.at[index].get(mode="clip"), weights)[group, place], out)

    return lax.fori_loop(0, tiles.max() + 1, step, jnp.zeros((len(x), weights.shape[1]), x.dtype))


def _at(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
