"""The engine's loop: take new requests, train one micro-batch, and then sample for as long as that took."""

import time
from collections.abc import Mapping

from tx.error import TxError
from tx.models.decoder import Model
from tx.tinker.engine.context import EngineContext
from tx.tinker.engine.live_states import LiveStates
from tx.tinker.engine.sampling_lane import SamplingLane
from tx.tinker.engine.sweeper import Sweeper
from tx.tinker.engine.training_lane import TrainingLane
from tx.tinker.store import queue
from tx.tinker.store.queue import Work

MAX_CRASHES = 3


class Engine:
    def __init__(self, context: EngineContext, models: Mapping[str, Model]) -> None:
        states = LiveStates(context, {name: model.architecture for name, model in models.items()})
        self._context, self._training = context, TrainingLane(context, models, states)
        self._sampling = {name: SamplingLane(context, model) for name, model in models.items()}
        self._sweeper = Sweeper(context, states)
        self._last_number = 0

    def run(self) -> None:
        self._sweeper.sweep()
        self._recover(self._fetch())
        while True:
            if self._context.link.wait_for_work(0 if self._busy else max(0, self._sweeper.due - time.time())):
                for work in self._fetch():
                    self._add(work)
                for lane in self._sampling.values():
                    lane.stop_abandoned()
            if time.time() >= self._sweeper.due:
                self._sweeper.sweep()
            self._turn()

    @property
    def _busy(self) -> bool:
        return bool(self._training.turns) or any(lane.busy for lane in self._sampling.values())

    def _turn(self) -> None:
        start = time.monotonic()
        self._training.turn()
        until = 2 * time.monotonic() - start
        while busy := [lane for lane in self._sampling.values() if lane.busy]:
            for lane in busy:
                lane.turn()
            if time.monotonic() > until:
                break
        self._context.link.running([])

    def _recover(self, backlog: list[Work]) -> None:
        """Takes up the requests that the previous engine left open.

        A request that two engines died on runs alone, after its run's earlier requests, so that a third crash is known
        to be its fault.
        """
        suspects = [work for work in backlog if work.crashes >= MAX_CRASHES - 1]
        until = {work.owner: work.number for work in suspects if work.kind != "sample"}
        rest = []
        for work in backlog:
            if work.crashes >= MAX_CRASHES:
                reason = f"the engine died {MAX_CRASHES} times on this request; it may need too much memory"
                self._context.fail(work, TxError(reason))
            elif work.crashes == MAX_CRASHES - 1 or work.number < until.get(work.owner, 0):
                self._add(work)
                while self._busy:
                    self._turn()
            else:
                rest.append(work)
        for work in rest:
            self._add(work)

    def _fetch(self) -> list[Work]:
        with self._context.database.read() as session:
            found = queue.open_after(session, self._last_number)
        self._last_number = found[-1].number if found else self._last_number
        return found

    def _add(self, work: Work) -> None:
        (self._sampling[work.base_model] if work.kind == "sample" else self._training).turns.add(work)
