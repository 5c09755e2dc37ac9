"""Reinforcement learning: sample groups of episodes, and move toward the better ones."""

import logging
from dataclasses import dataclass
from pathlib import Path

from skyrl_gym.rollout import derive_seed
from skyrl_train.config import SkyRLConfig
from skyrl_train.controller.examples import to_episode
from skyrl_train.controller.rollouts import Rollout, RolloutSource, describe_failures
from skyrl_train.controller.statistics import pick_samples, rollout_metrics
from skyrl_train.dataset.order import Cursor
from skyrl_train.error import TrainingError
from skyrl_train.evaluation.evaluator import Evaluator
from skyrl_train.generators.base import BatchMetadata
from skyrl_train.inference_engines.base import InferenceEngine
from skyrl_train.methods.base import Batch
from skyrl_train.methods.policy_update import PolicyUpdate
from skyrl_train.models.cost import Cost
from skyrl_train.tracking.record import Entry
from skyrl_train.weight_sync.base import WeightSync

logger = logging.getLogger(__name__)

MAX_FAILED_ROUNDS = 3  # in a row


@dataclass
class Reinforcement:
    config: SkyRLConfig
    engine: InferenceEngine
    weight_sync: WeightSync
    source: RolloutSource
    evaluator: Evaluator
    policy_update: PolicyUpdate
    cost: Cost

    @property
    def updates(self) -> int:
        return self.policy_update.learner.updates

    async def collect(self, cursor: Cursor, step: int) -> Batch[Rollout]:
        """A round replaces the groups that dynamic sampling dropped from the last one, or all if nothing was scored."""
        trainer, computed = self.config.trainer, self.engine.computed_tokens
        dynamic = trainer.algorithm.dynamic_sampling
        sampled, kept, own_metrics = list[Rollout](), list[Rollout](), dict[str, float]()
        rounds, failed_rounds = dynamic.max_sample_batches if dynamic.type else 1, 0
        while rounds and len(kept) < trainer.train_batch_size and cursor.epoch != trainer.epoch_limit:
            seed = derive_seed(trainer.seed, "train", cursor.epoch)
            indices, cursor = cursor.take(trainer.train_batch_size - len(kept))
            rollouts, own_metrics = await self.source.roll_out(indices, seed, BatchMetadata(step, "train"))
            sampled += rollouts
            if any(rollout.scored for rollout in rollouts):
                kept += [rollout for rollout in rollouts if not dynamic.type or not rollout.uniform]
                rounds, failed_rounds = rounds - 1, 0
            elif (failed_rounds := failed_rounds + 1) == MAX_FAILED_ROUNDS or (step, sampled) == (1, rollouts):
                # The step has not ended, so a resumed run plays these rows again.
                raise TrainingError(f"nothing could be scored at step {step}: {describe_failures(sampled)}")
        if failures := describe_failures(sampled):
            logger.warning("step %d: %s", step, failures)
        await self.engine.sleep()
        metrics = own_metrics | rollout_metrics(sampled, self.source.prompts.envs)
        metrics["tokens/engine"] = computed = self.engine.computed_tokens - computed
        metrics["perf/flops"] = self.cost.forward(computed, min(computed, int(metrics["tokens/sampled"])))
        if dynamic.type:
            metrics["rollout/dropped_groups"] = sum(rollout.uniform for rollout in sampled)
        return Batch(kept, cursor, Entry(metrics, pick_samples(sampled, "train")))

    def update(self, batch: Batch[Rollout], step: int, last_step: int) -> dict[str, float]:
        groups = [[to_episode(trajectory, self.config) for trajectory in rollout.scored] for rollout in batch.items]
        return self.policy_update(groups, step, last_step)

    async def publish(self, version: int) -> None:
        await self.weight_sync.publish(version)

    async def evaluate(self, step: int) -> Entry:
        entry = await self.evaluator(step)
        await self.engine.reset_prefix_cache()  # a resumed run has none of this cache, and must compute the same
        return entry

    def save(self, folder: Path) -> None:
        self.policy_update.save(folder)

    def load(self, folder: Path) -> None:
        self.policy_update.load(folder)

    def export(self, folder: Path) -> None:
        self.policy_update.learner.export(folder)
        self.source.chat.tokenizer.save_pretrained(folder)
