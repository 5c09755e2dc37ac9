"""Storing each turn's context as the part that it shares with an earlier turn, and the rest."""

from array import array
from collections.abc import Sequence

from skyrl_gym.rollout import Context, Sample, Trajectory, Turn


class Branches:
    """Records turns in a trajectory, storing each context relative to the earlier turn that shares most of it.

    An agent may go on from any earlier turn, rewrite its history or start afresh.
    """

    def __init__(self, trajectory: Trajectory) -> None:
        self._turns = trajectory.turns
        self._tips: dict[int, array[int]] = {}  # all the ids of each turn that no later one continues

    def add(self, context: Sequence[int], reply: Sample) -> None:
        ids = array("q", context)
        kept, parent = max(((_shared(ids, tip), turn) for turn, tip in self._tips.items()), default=(0, 0))
        if kept and kept == len(self._tips[parent]):
            del self._tips[parent]
        self._tips[len(self._turns)] = ids + array("q", reply.ids)
        self._turns.append(Turn(Context(list(context[kept:]), parent if kept else None, kept), reply))


def _shared(first: "array[int]", second: "array[int]") -> int:
    """Returns the length of the common prefix. It bisects over slices, so that the comparing is done in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
