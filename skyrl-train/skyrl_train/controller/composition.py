"""Choosing a batch from the groups that have ended."""

import itertools
from collections.abc import Mapping, Sequence

from skyrl_train.controller.groups import Group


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


def compose(ready: Sequence[Group], needs: Mapping[int, int], size: int) -> list[Group]:
    """Meets the quotas, and otherwise mirrors the pool in age and length, so that no batch is all short or all old."""
    pool, chosen = sorted(ready, key=lambda group: (group.version, group.rollout.length, group.ticket)), list[Group]()
    for version, count in (*sorted(needs.items()), (None, size)):
        eligible = sum(version is None or group.version <= version for group in pool)
        wanted = min(count - len(chosen), eligible)
        picked = {(2 * at + 1) * eligible // (2 * wanted) for at in range(wanted)}
        chosen += [pool[at] for at in sorted(picked)]
        pool = [group for at, group in enumerate(pool) if at not in picked]
    return chosen


def deal(groups: Sequence[Group], size: int) -> list[Group]:
    """Orders a batch so that its mini-batches of `size` groups have about as many tokens each."""
    rooms = [len(part) for part in itertools.batched(groups, size)]
    hands, tokens = [list[Group]() for _ in rooms], [0] * len(rooms)
    for group in sorted(groups, key=lambda group: (-group.rollout.length, group.ticket)):
        at = min((at for at, room in enumerate(rooms) if len(hands[at]) < room), key=tokens.__getitem__)
        hands[at].append(group)
        tokens[at] += group.rollout.length
    return [*itertools.chain(*hands)]
