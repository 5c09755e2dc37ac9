"""Reinforcement learning: sample groups of episodes, and move toward the better ones."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skyrl_train.checkpoints.store import Writes
from skyrl_train.compute import until_idle
from skyrl_train.config import SkyRLConfig
from skyrl_train.dataset.order import Cursor
from skyrl_train.evaluation.evaluator import Evaluator
from skyrl_train.inference_engines.base import InferenceEngine
from skyrl_train.learners.base import Example
from skyrl_train.methods.base import Batch
from skyrl_train.methods.examples import to_scored_episode
from skyrl_train.methods.idle_steps import idle_metrics
from skyrl_train.methods.logprob_check import Probe
from skyrl_train.methods.policy_update import PolicyUpdate
from skyrl_train.models.cost import Cost
from skyrl_train.models.saving import save_tokenizer
from skyrl_train.rollout.episodes import episodes_of
from skyrl_train.rollout.groups import GroupSource, describe_failures
from skyrl_train.rollout.metrics import pick_samples, rollout_metrics
from skyrl_train.rollout.prompt_choice import PromptChooser
from skyrl_train.rollout.prompt_queue import DataState
from skyrl_train.rollout.scheduler import RolloutScheduler
from skyrl_train.rollout.worker import RolloutBatch, RolloutWorker, TrainingGroup
from skyrl_train.tracking.record import Entry
from skyrl_train.weight_sync.base import WeightSync

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupBatch(Batch[TrainingGroup]):
    ended: Sequence[TrainingGroup]
    data_state: DataState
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
    chooser: PromptChooser | None = None

    def __post_init__(self) -> None:
        self._asynchronous = self.config.trainer.max_staleness > 0
        self._worker = RolloutWorker(self.source, self.config.trainer)
        self._scheduler = RolloutScheduler(self.config.trainer, self._worker, self.chooser)
        self._probe = Probe(self.engine, self.source, self.config.generator.sample_timeout)
        self._computed = self.engine.computed_tokens  # up to the last batch or evaluation
        self._update_seconds = 0.0
        self._began: tuple[float, float] | None = None  # the clock and the engine's busy time, when the step did

    @property
    def updates(self) -> int:
        return self.policy_update.learner.updates

    def batches_left(self, cursor: Cursor, epochs: int) -> int:
        return self._scheduler.batches_left(cursor, epochs)

    async def collect(self, cursor: Cursor, step: int) -> GroupBatch:
        self._began = asyncio.get_running_loop().time(), self._worker.engine_seconds
        if self._asynchronous and self.config.trainer.asynchrony.mode != "april":
            # An engine on the learner's thread goes first, so that environments have work during the update.
            await until_idle(self._update_seconds)
        rollouts, data_state = await self._scheduler.take(cursor, step - 1)
        if failures := describe_failures(rollouts.ended):
            logger.warning("step %d: %s", step, failures)
        spare = None
        if not self._asynchronous:
            await self.engine.sleep()
        elif rollouts.kept:
            spare = await self._probe.fresh_tokens(rollouts.kept, step - 1)
        entry = Entry(self._metrics(rollouts), pick_samples(rollouts.ended, "train"))
        return GroupBatch(list(rollouts.kept), data_state.cursor, entry, rollouts.ended, data_state, spare)

    def update(self, batch: Batch[TrainingGroup], step: int, last_step: int) -> dict[str, float]:
        assert isinstance(batch, GroupBatch)
        started = time.perf_counter()
        groups = [
            [to_scored_episode(trajectory, self.config, group.version, step - 1) for trajectory in group.scored]
            for group in batch.items
        ]
        metrics = self.policy_update(groups, step, last_step, batch.spare, [group.row for group in batch.items])
        scored = [id(trajectory) for group in batch.items for trajectory in group.scored]
        learnt = dict(zip(scored, self.policy_update.learnt, strict=False))
        batch.entry.episodes.append(episodes_of(batch.ended, "train", self.source.chat, learnt))
        metrics |= idle_metrics(groups, batch.ended, self.config)
        self._scheduler.commit(batch.data_state, batch.ended, metrics.get("staleness/score"))
        self._update_seconds = time.perf_counter() - started
        return metrics | (self._scheduler.staleness.metrics() if self._asynchronous else {})

    async def publish(self, version: int) -> dict[str, float]:
        metrics = dict(await self.weight_sync.publish(version))
        if self._began is not None:
            seconds = asyncio.get_running_loop().time() - self._began[0]
            metrics["timing/engine_idle"] = max(0.0, seconds - (self._worker.engine_seconds - self._began[1]))
            if self._asynchronous:
                self._probe.start(version)  # ahead of the new groups
        self._scheduler.advance(version)
        return metrics

    async def evaluate(self, step: int) -> Entry:
        computed = self.engine.computed_tokens
        entry = await self.evaluator(step)
        self._computed += self.engine.computed_tokens - computed
        if not self._asynchronous:
            await self.engine.reset_prefix_cache()  # a resumed run has none of this cache, and must compute the same
        return entry

    def waits_for(self) -> str:
        return self._scheduler.waits_for()

    async def close(self) -> None:
        await asyncio.gather(self._scheduler.close(), self._probe.close())

    def save(self, folder: Path, *, background: bool = False) -> Writes:
        self._scheduler.save(folder)
        return self.policy_update.save(folder, background=background)

    def load(self, folder: Path) -> None:
        self._scheduler.load(folder)
        self.policy_update.load(folder)

    def export(self, folder: Path) -> None:
        self.policy_update.learner.export(folder)
        save_tokenizer(folder, self.source.chat.tokenizer, self.source.chat.end_ids)

    def _metrics(self, rollouts: RolloutBatch) -> dict[str, float]:
        metrics = {**rollouts.metrics, **rollout_metrics(rollouts.ended, self.source.prompts.envs)}
        if not self.source.prompts.has_rewards:
            metrics = {key: value for key, value in metrics.items() if not key.startswith(("reward/", "episodes/"))}
        computed, self._computed = self.engine.computed_tokens - self._computed, self.engine.computed_tokens
        metrics["tokens/engine"] = computed
        metrics["perf/flops"] = self.cost.forward(computed, min(computed, int(metrics["tokens/sampled"])))
        if self.config.trainer.algorithm.dynamic_sampling.type:
            metrics["rollout/dropped_groups"] = sum(group.uniform for group in rollouts.ended)
        if self.source.retries:
            metrics["rollout/retried"] = sum(group.retried for group in rollouts.ended)
        return metrics
