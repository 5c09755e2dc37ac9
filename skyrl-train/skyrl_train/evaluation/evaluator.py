"""One evaluation, from prompts to metrics and dumps."""

import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

from skyrl_gym.rollout import derive_seed
from skyrl_train.controller.groups import Group, GroupSource, describe_failures
from skyrl_train.controller.statistics import environment_metrics, pick_samples
from skyrl_train.error import TrainingError
from skyrl_train.evaluation.dumps import write_dumps
from skyrl_train.evaluation.scores import eval_metrics
from skyrl_train.generators.base import BatchMetadata
from skyrl_train.tracking.record import Entry

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluator:
    source: GroupSource
    batch_size: int
    seed: int
    run_folder: Path
    alone: bool = False  # with no training beside it: its episodes are counted, and it stops if the first all fail

    async def __call__(self, step: int) -> Entry:
        """The seeds are the same at every step, so two scores differ by the weights alone."""
        groups: list[Group] = []
        for indices in itertools.batched(range(len(self.source.prompts)), self.batch_size):
            played, _ = await self.source.roll_out(indices, derive_seed(self.seed, "eval"), BatchMetadata(step, "eval"))
            groups += played
            if self.alone and not any(group.scored for group in groups):
                raise TrainingError(f"nothing could be scored: {describe_failures(groups)}")
        if failures := describe_failures(groups):
            logger.warning("evaluation at step %d: %s", step, failures)
        metrics = eval_metrics(groups)
        write_dumps(self.run_folder / "dumped_evals" / f"global_step_{step}_evals", groups, metrics, self.source.chat)
        if self.alone:
            metrics = metrics | environment_metrics(groups, self.source.prompts.envs)
        return Entry(metrics, pick_samples(groups, "eval"))
