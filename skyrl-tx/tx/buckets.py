"""Rounds array sizes up to a few values, because JAX compiles a program for each new shape."""

from collections.abc import Sequence

import numpy as np


def power_of_two(size: int, smallest: int = 1) -> int:
    return max(smallest, 1 << (size - 1).bit_length())


def bucket(size: int, smallest: int = 1) -> int:
    """Rounds `size` up to the next of 1, 2, 3, 4, 6, 8, 12, ..., which wastes less than a third."""
    whole = power_of_two(size, smallest)
    return whole * 3 // 4 if whole * 3 // 4 >= max(size, smallest) else whole


def pad(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Pads an array's leading axes to `shape`, with zeros at their ends."""
    if array.shape[: len(shape)] == tuple(shape):
        return array
    padded = np.zeros((*shape, *array.shape[len(shape) :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
