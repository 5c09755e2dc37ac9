"""Laying sequences out in rows of one length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tx.buckets import bucket, power_of_two

SHORTEST_ROW = 64


class PackedBatch(NamedTuple):
    rows: int
    length: int
    starts: list[int]  # of each sequence, counted through all the rows

    def cells(self, lengths: Sequence[int]) -> np.ndarray:
        """Returns each token's index in the flattened rows."""
        return np.concatenate([start + np.arange(size) for start, size in zip(self.starts, lengths, strict=True)])


def lay_out(lengths: Sequence[int], copies: int, hidden: int) -> PackedBatch:
    """Packs sequences into rows of one length, keeping their order.

    Short rows waste work on padding, and long ones on attention, so it tries a few lengths and takes the cheapest.
    """
    options = {bucket(max(lengths), 2 * SHORTEST_ROW), power_of_two(max(lengths), SHORTEST_ROW)}
    options |= {bucket(sum(lengths), 2 * SHORTEST_ROW), 2 * max(options), 4 * max(options)}
    layouts = [_fill(lengths, length, copies) for length in sorted(options)]
    return min(layouts, key=lambda layout: layout.rows * layout.length * (4 * hidden + layout.length))


def _fill(lengths: Sequence[int], length: int, copies: int) -> PackedBatch:
    starts, at = [], 0
    for size in lengths:
        if at % length + size > length:
            at += -at % length
        starts.append(at)
        at += size
    return PackedBatch(bucket(-(-at // (length * copies))) * copies, length, starts)
