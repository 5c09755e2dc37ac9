"""Adding up what the passes of one step found."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import fmean

from skyrl_train.learners.base import Pass


class Tally:
    def __init__(self) -> None:
        self._noted: dict[str, list[float]] = defaultdict(list)
        self._counts = Counter[str]()
        self._computed = self._flops = 0

    def count(self, result: Pass) -> Pass:
        self._computed, self._flops = self._computed + result.computed, self._flops + result.flops
        return result

    def note(self, key: str, value: float | None) -> None:
        """A figure that is noted at several updates is logged as their mean."""
        if value is not None:
            self._noted[key].append(value)

    def add(self, key: str) -> None:
        self._counts[key] += 1

    def update(self, figures: Mapping[str, float | None]) -> None:
        for key, value in figures.items():
            self.note(key, value)

    def totals(self) -> dict[str, float]:
        means = {key: fmean(values) for key, values in self._noted.items()}
        return {**means, **self._counts, "tokens/computed": self._computed, "perf/flops": self._flops}
