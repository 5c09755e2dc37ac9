"""Choosing a batch from the groups that have ended."""

import itertools
from collections.abc import Mapping, Sequence

from skyrl_train.controller.player import TrainingGroup


def quotas(unsettled: Mapping[int, int], oldest_allowed: int, size: int) -> dict[int, int]:
    """For some versions, how many groups of that or an older one this batch must hold.

    `unsettled` counts groups by version. Those of `oldest_allowed + k` have k more batches to go in, and no more.
    """
    versions = sorted(unsettled)
    totals = itertools.accumulate(unsettled[version] for version in versions)
    needs = {
        version: total - (version - oldest_allowed) * size for version, total in zip(versions, totals, strict=True)
    }
    return {version: need for version, need in needs.items() if need > 0}


def compose(ready: Sequence[TrainingGroup], size: int) -> list[TrainingGroup]:
    """The oldest versions first, so that ages stay even. Of the last one that it reaches, an even spread of lengths."""
    pool, chosen = sorted(ready, key=lambda group: (group.version, group.length, group.ticket)), list[TrainingGroup]()
    for _, alike in itertools.groupby(pool, key=lambda group: group.version):
        groups = list(alike)
        wanted = min(size - len(chosen), len(groups))
        chosen += [groups[(2 * at + 1) * len(groups) // (2 * wanted)] for at in range(wanted)]
    return chosen


def deal(groups: Sequence[TrainingGroup], size: int) -> list[TrainingGroup]:
    """Orders a batch so that its mini-batches of `size` groups have about as many tokens each."""
    rooms = [len(part) for part in itertools.batched(groups, size)]
    hands, tokens = [list[TrainingGroup]() for _ in rooms], [0] * len(rooms)
    for group in sorted(groups, key=lambda group: (-group.length, group.ticket)):
        at = min((at for at, room in enumerate(rooms) if len(hands[at]) < room), key=tokens.__getitem__)
        hands[at].append(group)
        tokens[at] += group.length
    return [*itertools.chain(*hands)]
