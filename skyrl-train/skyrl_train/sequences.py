"""Sequences with a number for each token that read like lists, and hold no Python object for each number.

A large step has tens of millions of tokens, and making, copying and freeing so many objects would take seconds.
"""

import array
import functools
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

type Code = Literal["i", "q", "f"]  # int32, int64, float32


def as_array(values: Any, code: Code) -> NDArray[Any]:
    """The values as an array that must not be written to. Raises `ValueError` if one does not fit."""
    if not isinstance(values, list | tuple):
        if (given := np.asarray(values)).dtype == code or code == "f":
            return given.astype(code, copy=False)
        values = given.tolist()
    try:  # struct reads a list three times as fast as NumPy
        wide = "d" if code == "f" else code
        return np.frombuffer(struct.Struct(f"{len(values)}{wide}").pack(*values), wide).astype(code, copy=False)
    except struct.error as error:
        raise ValueError(str(error)) from error


def joined(parts: Iterable[Any], code: Code) -> NDArray[Any]:
    return np.concatenate([np.empty(0, code), *(as_array(part, code) for part in parts)])


class Packed(array.array):
    """Numbers side by side in memory. A slice of them is a list."""

    @classmethod
    def of(cls, parts: Iterable[Any], code: Code) -> Any:
        """The parts end to end: packed, or as a list if a number does not fit, as a picture's token does not."""
        parts, packed = [*parts], cls(code)
        try:
            for part in parts:
                packed.frombytes(as_array(part, code).data.cast("B") if len(part) else b"")
        except ValueError:
            return [*itertools.chain(*parts)]
        return packed

    def __getitem__(self, at: Any) -> Any:
        return super().__getitem__(at).tolist() if isinstance(at, slice) else super().__getitem__(at)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and [*self] == [*other]

    def __ne__(self, other: object) -> bool:
        return not self == other


class Runs(Sequence[int]):
    """Positions that come in a few runs, as an episode's sampled tokens do. A list would take 40 bytes for each."""

    def __init__(self, runs: Iterable[range]) -> None:
        self.runs = [run for run in runs if run]
        self._length = sum(map(len, self.runs))

    @classmethod
    def of(cls, positions: Sequence[int]) -> "Runs":
        if isinstance(positions, Runs | range):
            return positions if isinstance(positions, Runs) else cls([positions])
        runs = np.split(array := np.asarray(positions, np.int64), np.flatnonzero(np.diff(array) != 1) + 1)
        return cls(range(run[0], run[-1] + 1) for run in runs if len(run))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(*self.runs)

    def __getitem__(self, at: Any) -> Any:
        return self.runs[at][at] if at in (0, -1) else self._array[at].tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.int64]:
        return np.concatenate(
            [np.empty(0, np.int64), *(np.arange(run.start, run.stop, run.step) for run in self.runs)], dtype=dtype
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and [*self] == [*other]

    def __repr__(self) -> str:
        return f"Runs({self.runs})"

    @functools.cached_property
    def _array(self) -> NDArray[np.int64]:
        return np.asarray(self)
