"""Which engine has a prompt's beginning in its cache."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

MAX_PROMPTS = 2**17
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Affinity[Engine]:
    """The episodes of a group begin with the same prompt, and a later turn's prompt begins with an earlier one's.

    Only whole prompts count, or a common system prompt would draw every request to one engine. A wrong match costs
    time and nothing else.
    """

    def __init__(self) -> None:
        self._homes: OrderedDict[int, Engine] = OrderedDict()

    def find(self, ids: Sequence[int]) -> Engine | None:
        """The engine that had the longest prompt with which this one begins."""
        return next(filter(None, map(self._homes.get, reversed(_prefix_hashes(ids).tolist()))), None)

    def remember(self, ids: Sequence[int], engine: Engine) -> None:
        key = int(_prefix_hashes(ids)[-1])
        self._homes[key] = engine
        self._homes.move_to_end(key)
        if len(self._homes) > MAX_PROMPTS:
            self._homes.popitem(last=False)

    def forget(self) -> None:
        self._homes.clear()


def _prefix_hashes(ids: Sequence[int]) -> np.ndarray:
    powers = np.full(len(ids), _MULTIPLIER).cumprod()
    return ((np.array(ids, np.int64) + 1).view(np.uint64) * powers).cumsum()
