"""Reinforcement learning: sample groups of episodes, and move toward the better ones."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skyrl_train.compute import until_idle
from skyrl_train.config import SkyRLConfig
from skyrl_train.controller.controller import Controller
from skyrl_train.controller.examples import to_episode
from skyrl_train.controller.groups import GroupSource, describe_failures
from skyrl_train.controller.ledger import Place
from skyrl_train.controller.player import Harvest, SourcePlayer, TrainingGroup
from skyrl_train.controller.probe import Probe
from skyrl_train.controller.statistics import pick_samples, rollout_metrics
from skyrl_train.dataset.order import Cursor
from skyrl_train.evaluation.evaluator import Evaluator
from skyrl_train.inference_engines.base import InferenceEngine
from skyrl_train.learners.base import Example
from skyrl_train.methods.base import Batch
from skyrl_train.methods.policy_update import PolicyUpdate
from skyrl_train.models.cost import Cost
from skyrl_train.tracking.record import Entry
from skyrl_train.weight_sync.base import WeightSync

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupBatch(Batch[TrainingGroup]):
    ended: Sequence[TrainingGroup]
    place: Place
    spare: Example | None  # tokens of the current version


@dataclass
class Reinforcement:
    config: SkyRLConfig
    engine: InferenceEngine
    weight_sync: WeightSync
    source: GroupSource
    evaluator: Evaluator
    policy_update: PolicyUpdate
    cost: Cost

    def __post_init__(self) -> None:
        self._asynchronous = self.config.trainer.max_staleness > 0
        self._player = SourcePlayer(self.source, self.config.trainer)
        self._controller = Controller(self.config.trainer, self._player)
        self._probe = Probe(self.engine, self.source, self.config.generator.sample_timeout)
        self._computed = self.engine.computed_tokens  # up to the last batch or evaluation
        self._update_seconds = 0.0
        self._began: tuple[float, float] | None = None  # the clock and the engine's busy time, when the step did

    @property
    def updates(self) -> int:
        return self.policy_update.learner.updates

    def batches_left(self, cursor: Cursor, epochs: int) -> int:
        return self._controller.batches_left(cursor, epochs)

    async def collect(self, cursor: Cursor, step: int) -> GroupBatch:
        self._began = asyncio.get_running_loop().time(), self._player.engine_seconds
        if self._asynchronous and self.config.trainer.asynchrony.mode != "april":
            # An engine on the learner's thread goes first, so that environments have work during the update.
            await until_idle(self._update_seconds)
        harvest, place = await self._controller.take(cursor, step - 1)
        if failures := describe_failures(harvest.ended):
            logger.warning("step %d: %s", step, failures)
        spare = None
        if not self._asynchronous:
            await self.engine.sleep()
        elif harvest.kept:
            spare = await self._probe.fresh_tokens(harvest.kept, step - 1)
        entry = Entry(self._metrics(harvest), pick_samples(harvest.ended, "train"))
        return GroupBatch(list(harvest.kept), place.cursor, entry, harvest.ended, place, spare)

    def update(self, batch: Batch[TrainingGroup], step: int, last_step: int) -> dict[str, float]:
        assert isinstance(batch, GroupBatch)
        started = time.perf_counter()
        groups = [
            [to_episode(trajectory, self.config, group.version, step - 1) for trajectory in group.scored]
            for group in batch.items
        ]
        metrics = self.policy_update(groups, step, last_step, batch.spare)
        self._controller.commit(batch.place, batch.ended, metrics.get("staleness/score"))
        self._update_seconds = time.perf_counter() - started
        return metrics | (self._controller.pacer.metrics() if self._asynchronous else {})

    async def publish(self, version: int) -> dict[str, float]:
        metrics = dict(await self.weight_sync.publish(version))
        if self._began is not None:
            seconds = asyncio.get_running_loop().time() - self._began[0]
            metrics["timing/engine_idle"] = max(0.0, seconds - (self._player.engine_seconds - self._began[1]))
            if self._asynchronous:
                self._probe.start(version)  # ahead of the new groups
        self._controller.advance(version)
        return metrics

    async def evaluate(self, step: int) -> Entry:
        computed = self.engine.computed_tokens
        entry = await self.evaluator(step)
        self._computed += self.engine.computed_tokens - computed
        if not self._asynchronous:
            await self.engine.reset_prefix_cache()  # a resumed run has none of this cache, and must compute the same
        return entry

    def waits_for(self) -> str:
        return self._controller.waits_for()

    async def close(self) -> None:
        await asyncio.gather(self._controller.close(), self._probe.close())

    def save(self, folder: Path) -> None:
        self.policy_update.save(folder)
        self._controller.save(folder)

    def load(self, folder: Path) -> None:
        self._controller.load(folder)
        self.policy_update.load(folder)

    def export(self, folder: Path) -> None:
        self.policy_update.learner.export(folder)
        self.source.chat.tokenizer.save_pretrained(folder)

    def _metrics(self, harvest: Harvest) -> dict[str, float]:
        metrics = {**harvest.metrics, **rollout_metrics(harvest.ended, self.source.prompts.envs)}
        computed, self._computed = self.engine.computed_tokens - self._computed, self.engine.computed_tokens
        metrics["tokens/engine"] = computed
        metrics["perf/flops"] = self.cost.forward(computed, min(computed, int(metrics["tokens/sampled"])))
        if self.config.trainer.algorithm.dynamic_sampling.type:
            metrics["rollout/dropped_groups"] = sum(group.uniform for group in harvest.ended)
        if self.source.retries:
            metrics["rollout/retried"] = sum(group.retried for group in harvest.ended)
        return metrics
