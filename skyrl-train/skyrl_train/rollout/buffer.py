"""Keeps groups in flight while the learner trains, and chooses each batch from those that have ended."""

import asyncio
import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from skyrl_train.cancellation import stop
from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.error import TrainingError
from skyrl_train.rollout.metrics import mean_metrics
from skyrl_train.rollout.prompt_queue import PromptQueue, PromptRef
from skyrl_train.rollout.worker import RolloutBatch, RolloutWorker, TrainingGroup, nothing_scored


@dataclass(frozen=True)
class _Flight:
    task: asyncio.Task[list[TrainingGroup]]
    version: int
    since: float


class AsyncBuffer:
    """Keeps a batch and `ahead` more groups unsettled, and hands out batches so that none outlives the bound.

    Admission is that of Fu et al. 2025, "AReaL". With `ahead` at most `max_staleness` batches, and each batch meeting
    its `quotas`, every group has a batch to go in before it is too old.
    """

    def __init__(self, config: TrainerConfig, prompts: PromptQueue, worker: RolloutWorker, version: int) -> None:
        self._config, self._prompts, self._worker = config, prompts, worker
        self._size, self._dynamic = config.train_batch_size, config.algorithm.dynamic_sampling
        self._version, self._ahead, self._in_training = version, 0, 0
        self._flights: dict[PromptRef, _Flight] = {}  # the oldest first
        self._ready: list[TrainingGroup] = []
        self._dropped: list[TrainingGroup] = []  # by dynamic sampling, since the last batch
        self._failed: list[TrainingGroup] = []
        self._unsettled = collections.Counter[int]()  # by version: in flight or ready
        self._ended = collections.Counter[int]()  # by version: ready
        self._numbers: dict[PromptRef, int] = {}  # in the order of their starts
        self._counter, self._last_scored = itertools.count(), -1
        self._requeued: set[PromptRef] = set()
        self._requeues = 0
        self._tasks: set[asyncio.Task[list[TrainingGroup]]] = set()  # also those that were given up and are closing
        self._changed = asyncio.Event()
        self._error: BaseException | None = None

    def advance(self, version: int, ahead: int) -> None:
        """Notes that the engine has this version now, and starts the groups that there is room for."""
        self._version, self._in_training = version, 0
        self._ahead = min(ahead, self._config.max_staleness * self._size)
        self._admit()

    async def take(self) -> RolloutBatch:
        """The next batch. It is short if the data ends, if dynamic sampling gives up, or if the round's time is up."""
        clock = asyncio.get_running_loop().time
        time_up, patience = clock() + (self._config.asynchrony.round_seconds or math.inf), math.inf
        while self._error is None:
            now = clock()
            needs = quotas(self._unsettled, self._version - self._config.max_staleness, self._size)
            if len(self._ready) >= self._size or not self._flights or (self._ready and now >= time_up):
                if (behind := self._unmet(needs)) is None:
                    return self._batch()
                # A straggler gets as long again as it has had, so at most half the wait is for nothing.
                patience = min(patience, time_up, 2 * now - next(iter(self._flights.values())).since)
                if now >= patience and self._requeue(behind):
                    continue
            await self._next_change(min((moment for moment in (time_up, patience) if moment > now), default=math.inf))
        raise self._error

    def waits_for(self) -> str:
        now = asyncio.get_running_loop().time()
        oldest = [
            f"{self._worker.origin(ref)} (since version {flight.version}, for {now - flight.since:.0f} s)"
            for ref, flight in itertools.islice(self._flights.items(), 3)
        ]
        counts = f"{len(self._flights)} groups in flight, with {len(self._ready)} of {self._size} ready"
        return f"{counts}; the oldest are of {'; '.join(oldest)}" if oldest else counts

    async def close(self) -> None:
        self._error = self._error or TrainingError("the buffer is closed")
        self._flights.clear()
        await stop(self._tasks)

    def _admit(self) -> None:
        capacity = self._size + self._ahead
        if (last_step := self._config.max_training_steps) is not None:
            capacity = min(capacity, (last_step - self._version) * self._size)
        if self._error or len(self._dropped) >= self._dynamic.max_sample_batches * self._size:
            return
        while (room := capacity - self._in_training - self._unsettled.total()) > 0 and not self._prompts.exhausted:
            for ref in self._prompts.draw(room):
                self._start(ref)

    def _start(self, ref: PromptRef) -> None:
        task = asyncio.create_task(self._worker.play([ref], self._version))
        task.add_done_callback(functools.partial(self._land, ref))
        self._tasks.add(task)
        self._flights[ref] = _Flight(task, self._version, task.get_loop().time())
        self._numbers[ref] = next(self._counter)
        self._unsettled[self._version] += 1

    def _land(self, ref: PromptRef, task: asyncio.Task[list[TrainingGroup]]) -> None:
        self._tasks.remove(task)
        error = TrainingError("the generator cancelled its own work") if task.cancelled() else task.exception()
        if ref not in self._flights or self._flights[ref].task is not task:
            return
        del self._flights[ref]
        self._changed.set()
        if error is not None:
            self._error = self._error or error
            return
        [group] = task.result()
        if scored := bool(group.scored):
            self._last_scored = max(self._last_scored, self._numbers[ref])
        if scored and not (self._dynamic.type and group.uniform):
            self._ready.append(group)
            self._ended[group.version] += 1
        else:
            (self._dropped if scored else self._failed).append(group)
            self._unsettled[group.version] -= 1
            try:
                self._admit()
            except TrainingError as raised:  # by the user's choice of prompts; nothing awaits this callback
                self._error = raised

    def _unmet(self, needs: Mapping[int, int]) -> int | None:
        """The oldest version of which too few groups have ended."""
        for version, need in needs.items():
            if sum(count for older, count in self._ended.items() if older <= version) < need:
                return version
        return None

    def _requeue(self, behind: int) -> bool:
        """Cancels and requeues what holds the batch back, unless that was done once before or would gain nothing."""
        late = itertools.takewhile(
            lambda item: item[1].version <= min(behind, self._version - 1), self._flights.items()
        )
        refs = [ref for ref, _ in late if ref not in self._requeued]
        for ref in reversed(refs):
            flight = self._flights.pop(ref)
            flight.task.cancel()
            self._unsettled[flight.version] -= 1
            self._prompts.requeue(ref)
        self._requeued.update(refs)
        self._requeues += len(refs)
        self._admit()
        return bool(refs)

    def _batch(self) -> RolloutBatch:
        if self._failed and self._last_scored < 0 and self._version == 0:
            raise nothing_scored(self._version, self._failed)
        kept = compose(self._ready, self._size)
        # Until a later group is scored, a failure may be an outage's. It stays owed, in case that stops the run.
        over = self._prompts.exhausted and not self._flights
        failed = [group for group in self._failed if over or self._numbers[group.ref] < self._last_scored]
        ended, versions = [*kept, *self._dropped, *failed], collections.Counter(group.version for group in kept)
        settled = {group.ref for group in ended}
        self._prompts.settle(settled)
        self._requeued -= settled
        self._numbers = {ref: number for ref, number in self._numbers.items() if ref not in settled}
        self._ready = [group for group in self._ready if group.ref not in settled]
        self._failed = [group for group in self._failed if group.ref not in settled]
        self._unsettled, self._ended = self._unsettled - versions, self._ended - versions
        metrics = {"rollout/requeued_groups": self._requeues, "rollout/in_flight": len(self._flights)}
        self._dropped, self._requeues, self._in_training = [], 0, self._size
        kept = deal(kept, self._config.policy_mini_batch_size or self._size)
        return RolloutBatch(kept, ended, mean_metrics(group.metrics for group in ended) | metrics)

    async def _next_change(self, until: float) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(until if until < math.inf else None):
                await self._changed.wait()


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
    """Chooses a batch from the groups that are ready.

    It takes the oldest versions first, so that ages stay even. Of the last version that it reaches, it takes an even
    spread of lengths.
    """
    pool, chosen = sorted(ready, key=lambda group: (group.version, group.length, group.ref)), list[TrainingGroup]()
    for _, alike in itertools.groupby(pool, key=lambda group: group.version):
        groups = list(alike)
        wanted = min(size - len(chosen), len(groups))
        chosen += [groups[(2 * at + 1) * len(groups) // (2 * wanted)] for at in range(wanted)]
    return chosen


def deal(groups: Sequence[TrainingGroup], size: int) -> list[TrainingGroup]:
    """Orders a batch so that its mini-batches of `size` groups have about as many tokens each."""
    rooms = [len(part) for part in itertools.batched(groups, size)]
    hands, tokens = [list[TrainingGroup]() for _ in rooms], [0] * len(rooms)
    for group in sorted(groups, key=lambda group: (-group.length, group.ref)):
        at = min((at for at, room in enumerate(rooms) if len(hands[at]) < room), key=tokens.__getitem__)
        hands[at].append(group)
        tokens[at] += group.length
    return [*itertools.chain(*hands)]
