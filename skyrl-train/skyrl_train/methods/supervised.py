"""Learning from written conversations: SFT, and with a reference, DPO."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from skyrl_gym.error import DataError
from skyrl_gym.rollout import ChatFormat
from skyrl_train.algorithms.losses import preference_margins
from skyrl_train.algorithms.schedules import learning_rate
from skyrl_train.checkpoints.store import Writes
from skyrl_train.compute import compute
from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.dataset.conversations import Conversations
from skyrl_train.dataset.order import Cursor
from skyrl_train.learners.base import Example, ForwardOutput, Learner, Objective, Scorer
from skyrl_train.methods.base import Batch, OptimizerStep, StepMetrics
from skyrl_train.methods.examples import to_example
from skyrl_train.models.saving import save_tokenizer
from skyrl_train.tracking.record import Entry


@dataclass(frozen=True)
class Supervised:
    config: TrainerConfig
    learner: Learner
    reference: Scorer | None  # with one, the rows are pairs
    chat: ChatFormat
    training: Conversations
    validation: Conversations
    _optimizer_step: OptimizerStep = field(default_factory=lambda: OptimizerStep("policy"), init=False)

    @property
    def updates(self) -> int:
        return self.learner.updates

    def batches_left(self, cursor: Cursor, epochs: int) -> int:
        return cursor.batches_until(epochs, self.config.train_batch_size)

    def waits_for(self) -> str:
        return "the chat template"

    async def collect(self, cursor: Cursor, step: int) -> Batch[Example]:
        indices, cursor = cursor.take(self.config.train_batch_size)
        examples = self._examples(self.training, indices)
        return Batch(examples, cursor, Entry({"tokens/trained": sum(map(len, examples))}))

    def update(self, batch: Batch[Example], step: int, last_step: int) -> dict[str, float]:
        step_metrics, algorithm = StepMetrics(), self.config.algorithm
        examples = self._with_reference(batch.items, step_metrics)
        if self.reference is None:
            result = self.learner.forward_backward(
                examples, Objective("cross_entropy", algorithm.own_reduction, algorithm)
            )
        else:
            result = self.learner.forward_backward(examples, Objective("dpo", "pair_mean", algorithm))
            margins = self._margins(examples, result)
            step_metrics.update(
                {"dpo/accuracy": (margins > 0).float().mean().item(), "dpo/margin": margins.mean().item()}
            )
        lr = learning_rate(self.config.policy.optimizer_config, step, last_step)
        entropy = result.entropy and result.entropy / sum(map(len, examples))
        step_metrics.update({"policy/loss": step_metrics.count(result).loss, "policy/entropy": entropy})
        step_metrics.note("policy/lr", lr)
        self._optimizer_step.step(self.learner, lr, step_metrics)
        return step_metrics.totals()

    async def publish(self, version: int) -> dict[str, float]:
        """Does nothing: nothing samples, so nothing needs the weights."""
        return {}

    async def close(self) -> None:
        """Does nothing, since nothing is in flight."""

    async def evaluate(self, step: int) -> Entry:
        """Computes the held-out loss, as a mean over the tokens or over the pairs."""
        parts = itertools.batched(range(len(self.validation)), self.config.eval_batch_size)
        scores = torch.cat([await compute(self._score, self._examples(self.validation, part)) for part in parts])
        if self.reference is None:
            return Entry({"eval/all/loss": -scores.mean().item()})
        accuracy = (scores > 0).float().mean().item()
        return Entry({"eval/all/loss": -F.logsigmoid(scores).mean().item(), "eval/all/accuracy": accuracy})

    def save(self, folder: Path, *, background: bool = False) -> Writes:
        return [self.learner.save(folder / "policy", background=background)]

    def load(self, folder: Path) -> None:
        self.learner.load(folder / "policy")

    def export(self, folder: Path) -> None:
        self.learner.export(folder)
        save_tokenizer(folder, self.chat.tokenizer, self.chat.end_ids)

    def _examples(self, rows: Conversations, indices: Iterable[int]) -> list[Example]:
        examples = []
        for row in map(rows.__getitem__, indices):
            try:
                examples += [to_example(conversation, self.chat) for conversation in rows.of(row)]
            except Exception as error:  # a template may raise anything
                raise DataError(f"{row.origin}: {error}") from error
        return examples

    def _with_reference(self, examples: list[Example], step_metrics: StepMetrics) -> list[Example]:
        if self.reference is None:
            return examples
        scores = step_metrics.count(self.reference.forward(examples, 1.0)).scores
        return [replace(example, ref_logprobs=each) for example, each in zip(examples, scores, strict=True)]

    def _score(self, examples: list[Example]) -> Tensor:
        """Each token's logprob, or each pair's margin."""
        examples = self._with_reference(examples, StepMetrics())
        result = self.learner.forward(examples, 1.0)
        return _joined(result.scores) if self.reference is None else self._margins(examples, result)

    def _margins(self, examples: Sequence[Example], result: ForwardOutput) -> Tensor:
        references, lengths = _joined([each.ref_logprobs for each in examples]), torch.tensor([*map(len, examples)])
        return preference_margins(_joined(result.scores), references, lengths, self.config.algorithm.dpo_beta)


def _joined(parts: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([part for part in parts if part is not None])
