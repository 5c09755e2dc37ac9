"""Turns one batch's rewards into advantages, and updates the policy and its critic."""

import functools
import itertools
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skyrl_gym.data import Row
from skyrl_train.algorithms.corrections import by_sequence, correction_weights, corrects, token_corrections
from skyrl_train.algorithms.estimators import ESTIMATORS, Episodes, value_targets
from skyrl_train.algorithms.kl import adapt_coefficient, kl_estimate
from skyrl_train.algorithms.policy_loss import POLICY_LOSSES
from skyrl_train.algorithms.schedules import learning_rate
from skyrl_train.checkpoints.store import Writes
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.algorithm import CorrectionConfig
from skyrl_train.error import CheckpointError, ConfigError, TrainingError
from skyrl_train.learners.base import Example, Learner, Objective, Scorer, Trainable
from skyrl_train.methods.base import OptimizerStep, StepMetrics, in_chunks
from skyrl_train.methods.distillation import REVERSE_KL, Teachers
from skyrl_train.methods.examples import ScoredEpisode, for_another_model
from skyrl_train.methods.logprob_check import LogprobGapCheck, SamplerCheck, has_nan
from skyrl_train.packing import Support, TokenSequence, pack

logger = logging.getLogger(__name__)

_KEY = "trainer.algorithm.off_policy_correction"


@dataclass
class PolicyUpdate:
    config: SkyRLConfig
    learner: Learner
    reference: Scorer | None
    critic: Trainable | None
    gap_check: LogprobGapCheck
    teachers: Teachers | None = None

    def __post_init__(self) -> None:
        self._algorithm = self.config.trainer.algorithm
        self._temperature = self.config.generator.sampling_params.temperature
        self._kl_coef = self._algorithm.kl_loss_coef if self._algorithm.uses_kl else 0.0
        self._teacher_coef = self._algorithm.opd.kl_coef if self.teachers else 0.0
        self._policy_step, self._critic_step = OptimizerStep("policy"), OptimizerStep("critic")
        self._correction = correction_of(self.config)
        self._asynchronous = self.config.trainer.max_staleness > 0
        # There the loss weighs its own tokens, which saves every step a pass.
        self._corrects_in_loss = self._asynchronous and not by_sequence(self._correction)
        # For each episode of the last batch: whether it was trained on, its advantages and the learner's logprobs.
        self.learnt: list[dict[str, Any]] = []

    def __call__(
        self,
        groups: Sequence[Sequence[ScoredEpisode]],
        step: int,
        last_step: int,
        spare: Example | None = None,
        rows: Sequence[Row] = (),
    ) -> dict[str, float]:
        """Trains on one batch, and returns its metrics.

        `spare` has tokens of the current version, in case the groups have few. `rows` are the groups', which name their
        teachers.
        """
        trainer, step_metrics, episodes = self.config.trainer, StepMetrics(), [*itertools.chain(*groups)]
        self.learnt = []
        if not any(episode.trained for episode in episodes):
            logger.warning("step %d has no episode to train on: each failed, was masked or was dropped", step)
            return step_metrics.totals()
        size = trainer.policy_mini_batch_size or len(groups)
        check = SamplerCheck(self.gap_check, self.learner, self._temperature, self._asynchronous, spare)
        examples = self._score([episode.example for episode in episodes], step_metrics, several=len(groups) > size)
        if examples[0].old_logprobs is not None:
            check(episodes, _column(examples, "old_logprobs"), step_metrics)
        examples = self._with_advantages(examples, groups, step_metrics)
        if self.teachers is not None and not self._algorithm.opd.exact_kl:
            rows = [row for row, group in zip(rows, groups, strict=True) for _ in group]
            logprobs = self.teachers.logprobs(examples, rows, self._temperature, step_metrics)
            examples = _with(examples, teacher_logprobs=logprobs)
        _note_traces([path for example in examples for path in example.paths], step_metrics)
        self.learnt = [*map(_learnt, episodes, examples)]

        mini_batches, remaining = [], iter(examples)
        for part in itertools.batched(groups, size):
            trained = [
                example for episode, example in zip(itertools.chain(*part), remaining, strict=False) if episode.trained
            ]
            if trained:
                mini_batches.append([sequence for example in trained for sequence in self._sequences(example)])
        for mini_batch in mini_batches * trainer.update_epochs_per_batch:
            scores = self._backward(mini_batch, step_metrics)
            if mini_batch[0].old_logprobs is None:
                check([episode for episode in episodes if episode.trained], scores, step_metrics)
                self._note_logprobs(mini_batch, scores)
            step_metrics.note("policy/lr", lr := learning_rate(trainer.policy.optimizer_config, step, last_step))
            self._policy_step.step(self.learner, lr, step_metrics)
            if self.critic is not None:
                step_metrics.note(
                    "critic/loss",
                    step_metrics.count(
                        self.critic.forward_backward(for_another_model(mini_batch), self._objective())
                    ).loss,
                )
                lr = learning_rate(trainer.critic.optimizer_config, step, last_step)
                self._critic_step.step(self.critic, lr, step_metrics)
        for each, example in zip(self.learnt, examples, strict=True):
            if example.teacher_logprobs is not None and len(each["learner_logprobs"]):  # as the loss worked them out
                kl = each["learner_logprobs"] - example.teacher_logprobs
                each["advantages"] = example.advantages - self._teacher_coef * kl
        if self.reference is not None:
            step_metrics.note("policy/kl_coef", self._kl_coef)
            ref_kl = step_metrics.totals()["policy/ref_kl"]
            self._kl_coef = adapt_coefficient(self._kl_coef, ref_kl, len(episodes), self._algorithm.kl_ctrl)
        return step_metrics.totals()

    def save(self, folder: Path, *, background: bool = False) -> Writes:
        if self._algorithm.kl_ctrl.type == "adaptive":
            (folder / "kl.json").write_text(json.dumps({"coefficient": self._kl_coef}))
        trained = {"policy": self.learner, "critic": self.critic}
        return [each.save(folder / role, background=background) for role, each in trained.items() if each is not None]

    def load(self, folder: Path) -> None:
        self.learner.load(folder / "policy")
        if self.critic is not None and (folder / "critic").exists():
            self.critic.load(folder / "critic")
        elif self.critic is not None:
            logger.warning("%s has no critic, so a new one starts here", folder)
        if self._algorithm.kl_ctrl.type == "adaptive" and (folder / "kl.json").exists():
            try:
                self._kl_coef = float(json.loads((folder / "kl.json").read_bytes())["coefficient"])
            except (ValueError, KeyError, TypeError) as error:
                raise CheckpointError(f"{folder / 'kl.json'} is damaged") from error

    def _score(self, examples: list[Example], step_metrics: StepMetrics, *, several: bool) -> list[Example]:
        """Adds what the policy, the reference and the critic make of each token before any update.

        With one update a batch, its own pass gives the old logprobs, so they need none of their own.
        """
        unknown = has_nan(_column(examples, "sampler_logprobs"))
        if unknown and (
            corrects(self._correction) or POLICY_LOSSES[self._algorithm.policy_loss_type].holds_sampler_ratio
        ):
            is_added = self._correction != self._algorithm.off_policy_correction
            is_for_staleness = is_added and self.config.generator.quantization is None
            way_out = (
                "; to train on stale samples uncorrected, set trainer.algorithm.off_policy_correction.when_stale=false"
            )
            raise TrainingError(
                "this loss needs the sampler's logprobs, and the generator gave no rollout_logprobs"
                + (way_out if is_for_staleness else "")
            )
        corrects_first = corrects(self._correction) and not self._corrects_in_loss
        kl_of_stale = self._asynchronous and self._algorithm.use_kl_in_reward  # the sampler's logprobs will not do
        if several or unknown or self.config.trainer.update_epochs_per_batch > 1 or corrects_first or kl_of_stale:
            old = step_metrics.count(self.learner.forward(examples, self._temperature)).scores
            examples = _with(examples, old_logprobs=old, **({"sampler_logprobs": old} if unknown else {}))
        if self.reference is not None:
            examples = _with(
                examples,
                ref_logprobs=step_metrics.count(
                    self.reference.forward(for_another_model(examples), self._temperature)
                ).scores,
            )
            step_metrics.note("policy/ref_kl", torch.cat([self._kl(example) for example in examples]).mean().item())
        if self.critic is not None:
            examples = _with(
                examples,
                old_values=step_metrics.count(
                    self.critic.forward(for_another_model(examples), self._temperature)
                ).scores,
            )
            step_metrics.note("critic/value", _joined(examples, "old_values").mean().item())
        return examples

    def _with_advantages(
        self, examples: list[Example], groups: Sequence[Sequence[ScoredEpisode]], step_metrics: StepMetrics
    ) -> list[Example]:
        if not self.config.trainer.learns_from_rewards:
            return examples
        algorithm, episodes = self._algorithm, [*itertools.chain(*groups)]
        rewards = torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)
        token_rewards = [episode.token_rewards for episode in episodes]
        if algorithm.use_kl_in_reward:
            penalties = [self._kl_coef * self._kl(example).double() for example in examples]
            rewards -= torch.stack([penalty.sum() for penalty in penalties])
            token_rewards = [earned - penalty for earned, penalty in zip(token_rewards, penalties, strict=True)]
        step_metrics.note("reward/avg_shaped_reward", rewards.mean().item())
        values = [example.old_values.double() for example in examples if example.old_values is not None]
        batch = Episodes(rewards, token_rewards, values)
        advantages = ESTIMATORS[algorithm.advantage_estimator](batch, [*map(len, groups)], algorithm)
        examples = _with(examples, advantages=[*map(_float32, advantages)])
        if values:
            examples = _with(examples, value_targets=[part.float() for part in value_targets(batch, algorithm)])
        return examples

    def _sequences(self, example: Example) -> list[Example]:
        """What the loss takes for one sequence: the episode, or each of its turns."""
        sequences = example.by_path() if self.config.generator.step_wise_trajectories else [example]
        if self._corrects_in_loss or not corrects(correction := self._correction):
            return sequences
        pairs = zip(_column(sequences, "old_logprobs"), _column(sequences, "sampler_logprobs"), strict=True)
        return _with(sequences, corrections=[correction_weights(*pair, correction) for pair in pairs])

    def _backward(self, examples: list[Example], step_metrics: StepMetrics) -> list[Tensor | None]:
        """Adds a mini-batch's gradient. Returns the logprobs of each example, or None for one that was not run."""
        result = step_metrics.count(self.learner.forward_backward(examples, self._objective()))
        step_metrics.note("policy/loss", result.loss)
        step_metrics.update({f"loss/{name}": value for name, value in result.metrics.items()})
        step_metrics.note(REVERSE_KL, result.teacher_kl)
        step_metrics.note("policy/clip_fraction", result.clipped / sum(map(len, examples)))
        if examples[0].corrections is not None:
            step_metrics.note("policy/correction_weight", _mean(torch.clone, _column(examples, "corrections")))
        if not result.computed:  # no advantage anywhere, and the sampler must still be checked
            result = step_metrics.count(self.learner.forward(examples[:1], self._temperature))
        scores = result.scores + [None] * (len(examples) - len(result.scores))
        ran = [example for example, own in zip(examples, scores, strict=True) if own is not None]
        sampled, current = _column(ran, "sampler_logprobs"), [own for own in scores if own is not None]
        if self._corrects_in_loss and corrects(self._correction):
            old = current if ran[0].old_logprobs is None else _column(ran, "old_logprobs")
            weight = _mean(functools.partial(token_corrections, config=self._correction), old, sampled)
            step_metrics.note("policy/correction_weight", weight)
        if result.entropy is None:  # the surprise estimates it
            step_metrics.note("policy/entropy", _mean(torch.neg, current))
        else:
            step_metrics.note("policy/entropy", result.entropy / sum(map(len, current)))
        step_metrics.note("policy/kl", _mean(functools.partial(kl_estimate, form="k3"), sampled, current))
        return scores

    def _note_logprobs(self, sequences: Sequence[Example], scores: Sequence[Tensor | None]) -> None:
        """`sequences` are those of all the trained episodes, in order."""
        unknown = torch.tensor(torch.nan)
        parts = (unknown.expand(len(each)) if own is None else own for each, own in zip(sequences, scores, strict=True))
        for each in (each for each in self.learnt if each["trained"]):
            own = [next(parts)]
            while sum(map(len, own)) < len(each["advantages"]):
                own.append(next(parts))
            each["learner_logprobs"] = torch.cat(own) if own[1:] else own[0]

    def _kl(self, example: Example) -> Tensor:
        logprobs = example.sampler_logprobs if example.old_logprobs is None else example.old_logprobs
        assert logprobs is not None and example.ref_logprobs is not None
        return kl_estimate(logprobs, example.ref_logprobs, self._algorithm.kl_estimator_type)

    def _objective(self) -> Objective:
        algorithm = self._algorithm
        length = algorithm.max_seq_len or self.config.generator.sampling_params.max_generate_length
        in_loss = self._correction if self._corrects_in_loss else CorrectionConfig()
        return Objective(
            algorithm.policy_loss_type,
            algorithm.loss_reduction,
            algorithm.model_copy(update={"max_seq_len": length, "off_policy_correction": in_loss}),
            self._temperature,
            kl_coef=self._kl_coef if algorithm.use_kl_loss else 0.0,
            entropy_coef=algorithm.entropy_loss_coef if algorithm.use_entropy_loss else 0.0,
            teacher_coef=self._teacher_coef,
        )


def _note_traces(paths: Sequence[TokenSequence], step_metrics: StepMetrics) -> None:
    if supports := [path.support for path in paths if path.support is not None]:
        sizes = Support.joined(supports).sizes
        step_metrics.update({"replay/support_size": float(sizes.mean()), "replay/single": float((sizes == 1).mean())})
    if any(path.routes is not None for path in paths):
        [tree] = pack(paths, sum(len(path.ids) for path in paths))
        step_metrics.note("replay/route_conflicts", tree.route_conflicts / max(int(tree.uses.sum()) - len(tree), 1))


def _learnt(episode: ScoredEpisode, example: Example) -> dict[str, Any]:
    logprobs = () if example.old_logprobs is None else example.old_logprobs
    return {"trained": episode.trained, "advantages": example.advantages, "learner_logprobs": logprobs}


def _with(examples: Sequence[Example], **columns: Sequence[Any]) -> list[Example]:
    return [replace(each, **{name: column[at] for name, column in columns.items()}) for at, each in enumerate(examples)]


def _joined(examples: Sequence[Example], column: str) -> Tensor:
    return torch.cat(_column(examples, column))


def _column(examples: Sequence[Example], name: str) -> list[Tensor]:
    return [getattr(example, name) for example in examples]


def _mean(function: Callable[..., Tensor], *columns: Sequence[Tensor]) -> float:
    """The mean over all tokens of a function of each token's entries in the columns."""
    return sum(function(*chunk).sum().item() for chunk in in_chunks(*columns)) / max(sum(map(len, columns[0])), 1)


def _float32(values: Tensor) -> Tensor:
    """An advantage that is the same for all of an episode's tokens stays one number."""
    return values[:1].float().expand(len(values)) if values.stride() == (0,) else values.float()


def correction_of(config: SkyRLConfig) -> CorrectionConfig:
    """The user's correction. If they chose none, a stale or quantized sampler gets truncated importance sampling."""
    chosen, loss = config.trainer.algorithm.off_policy_correction, config.trainer.algorithm.policy_loss_type
    is_quantized = config.generator.quantization is not None
    if not config.trainer.max_staleness and not is_quantized:
        return chosen
    if POLICY_LOSSES[loss].holds_sampler_ratio:
        if chosen.tis_ratio_type is not None:
            raise ConfigError(f"{_KEY}.tis_ratio_type would correct twice, as the loss '{loss}' holds that ratio")
        return chosen
    if (chosen.when_stale or is_quantized) and not corrects(chosen):
        return chosen.model_copy(update={"tis_ratio_type": "token"})
    return chosen
