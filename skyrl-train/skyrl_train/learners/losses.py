"""Weighs a mini-batch's policy or value loss by token, so that any micro-batch of it can be taken alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from skyrl_train.algorithms.kl import kl_estimate
from skyrl_train.algorithms.losses import clipped_value_loss
from skyrl_train.algorithms.policy_loss import POLICY_LOSSES, LossInputs, LossTerms, token_weights
from skyrl_train.error import TrainingError
from skyrl_train.learners.base import Example, Objective, Share
from skyrl_train.models.head import ChunkLoss
from skyrl_train.models.router_loss import RouterLoss

_COLUMNS = ("advantages", "sampler_logprobs", "old_logprobs", "ref_logprobs", "corrections", "teacher_logprobs")
TEACHER_KL = ""  # among the metrics, where no loss would put one of its own

type MetricTotals = dict[str, tuple[float, int]]  # by name, a sum and the number of tokens in it


def gives_gradient(examples: Sequence[Example], objective: Objective, *, may_skip: bool = True) -> list[bool]:
    """Whether each example must be run. Under most losses, one without an advantage need not."""
    loss = POLICY_LOSSES[objective.loss]
    may_skip &= loss.zero_without_advantage and (loss.figures is None or loss.scope == "sequence")
    may_skip &= not (objective.kl_coef or objective.entropy_coef or objective.teacher_coef)
    return [not may_skip or _any(example.advantages) for example in examples]


def _any(values: Tensor) -> bool:
    return bool(len(values) and (values[0] or values.any()))  # the first one mostly tells


def weights_of(examples: Sequence[Example], objective: Objective) -> Tensor:
    """The weight of one token of each example of a whole mini-batch."""
    return token_weights(_lengths(examples), objective.reduction, objective.algorithm.max_seq_len)


def _lengths(examples: Sequence[Example]) -> Tensor:
    return torch.tensor([len(example) for example in examples], dtype=torch.int64)


class MiniBatchLoss:
    """A share's part of a mini-batch's loss, as a weighted sum over targets, any part of which can be taken alone."""

    def __init__(self, share: Share, objective: Objective) -> None:
        assert share.weights is not None
        self._loss, self._objective, self._figures = POLICY_LOSSES[objective.loss], objective, share.figures
        self.needs_figures = self._loss.figures is not None and share.figures is None
        self.figures_need_entropy = self.needs_figures and self._loss.needs_entropy
        self.clipped = 0
        self.metric_totals: MetricTotals = {}
        self.lengths = _lengths(share)
        self._weights = share.weights.repeat_interleave(self.lengths)
        self._columns = {name: join(share, name) for name in _COLUMNS}
        self.needs_teacher = bool(objective.teacher_coef) and self._columns["teacher_logprobs"] is None

    def scopes(self) -> Tensor:
        """A number for each example. Those with the same one share their figures."""
        size = {"sequence": 1, "pair": 2, "batch": len(self.lengths)}[self._loss.scope]
        return torch.arange(len(self.lengths)) // max(size, 1)

    def figures(self, logprobs: Tensor, entropies: Tensor | None = None) -> Tensor:
        """Computes the loss's figures from every target's logprob. A row is right if the logprobs of its scope are."""
        assert self._loss.figures is not None
        inputs = self._inputs(logprobs, entropies, slice(None), None)
        figures = self._loss.figures(inputs, self.lengths, self._objective.algorithm)
        if len(figures) != len(logprobs):
            raise TrainingError(f"the figures of the loss '{self._objective.loss}' must have a row for each token")
        return figures.float()

    def over(self, targets: Tensor, figures: Tensor | None, *, has_entropy: bool = True) -> ChunkLoss:
        objective, figures = self._objective, self._figures if figures is None else figures

        def loss(logprobs: Tensor, entropies: Tensor, edges: slice) -> Tensor:
            picked = targets[edges]
            inputs = self._inputs(logprobs, entropies if has_entropy else None, picked, figures)
            result = self._loss.function(inputs, objective.algorithm)
            if not isinstance(result, LossTerms) or result.loss.shape != logprobs.shape:
                raise TrainingError(f"the loss '{objective.loss}' must return LossTerms with a term for each token")
            self.clipped += 0 if result.clipped is None else int(result.clipped.sum())
            self.note(result.metrics, logprobs.shape)
            if (teachers := self._columns["teacher_logprobs"]) is not None:
                self.note({TEACHER_KL: inputs.old_logprobs - teachers[picked].to(logprobs.device)}, logprobs.shape)
            terms = result.loss
            if (corrections := self._columns["corrections"]) is not None:
                terms = terms * corrections[picked].to(terms.device)
            if objective.kl_coef:
                assert inputs.ref_logprobs is not None
                kl = kl_estimate(logprobs, inputs.ref_logprobs, objective.algorithm.kl_estimator_type)
                terms = terms + objective.kl_coef * kl
            if objective.entropy_coef:
                terms = terms - objective.entropy_coef * entropies
            return (terms * self._weights[picked].to(terms.device)).sum()

        return loss

    def teacher_weights(self, targets: Tensor) -> Tensor:
        """What the exact KL from the teacher weighs at each of these targets."""
        return self._objective.teacher_coef * self._weights[targets]

    def note(self, metrics: Mapping[str, Tensor], shape: torch.Size) -> None:
        for name, values in metrics.items():
            if not isinstance(values, Tensor) or values.shape != shape:
                raise TrainingError(
                    f"the metric '{name}' of the loss '{self._objective.loss}' must have a value for each token"
                )
            total, count = self.metric_totals.get(name, (0.0, 0))
            self.metric_totals[name] = total + values.detach().double().sum().item(), count + len(values)

    def _inputs(
        self, logprobs: Tensor, entropies: Tensor | None, picked: Tensor | slice, figures: Tensor | None
    ) -> LossInputs:
        columns = {**self._columns, "figures": figures}
        given = {name: column[picked].to(logprobs.device) for name, column in columns.items() if column is not None}
        old = given.get("old_logprobs", logprobs.detach())
        sampled = given.get("sampler_logprobs", old)
        advantages = given["advantages"]
        if "teacher_logprobs" in given:  # here, since with one update a batch no earlier pass gave the old logprobs
            advantages = advantages - self._objective.teacher_coef * (old - given["teacher_logprobs"])
        return LossInputs(
            logprobs, old, sampled, advantages, given.get("ref_logprobs"), given.get("figures"), entropies
        )


def metric_means(parts: Iterable[MetricTotals]) -> tuple[dict[str, float], float | None]:
    """The means of a loss's own metrics and of the KL from any teacher, from each rank's totals."""
    totals: MetricTotals = {}
    for name, (total, count) in (item for part in parts for item in part.items()):
        before = totals.get(name, (0.0, 0))
        totals[name] = before[0] + total, before[1] + count
    means = {name: total / count for name, (total, count) in totals.items() if count}
    return means, means.pop(TEACHER_KL, None)


class ValueLoss:
    """The critic's loss over a mini-batch, as a weighted sum of which any part can be taken alone."""

    def __init__(self, share: Share, objective: Objective) -> None:
        assert share.weights is not None
        names = ("old_values", "value_targets")
        columns = (torch.cat([torch.empty(0), *(getattr(each, name) for each in share)]) for name in names)
        self._columns = (share.weights.repeat_interleave(_lengths(share)), *columns)
        self._clip = objective.algorithm.value_clip

    def over(self, targets: Tensor) -> Callable[[Tensor], Tensor]:
        def loss(values: Tensor) -> Tensor:
            weights, old, wanted = (column[targets].to(values.device) for column in self._columns)
            return (clipped_value_loss(values, old, wanted, self._clip) * weights).sum()

        return loss


def join(examples: Sequence[Example], column: str) -> Tensor | None:
    parts = [part for example in examples if (part := getattr(example, column)) is not None]
    if parts and len(parts) < len(examples):
        raise ValueError(f"either every example of a mini-batch has {column}, or none has")
    return torch.cat(parts) if parts else None


class PolicyLosses:
    """Gives each micro-batch its part of the policy loss.

    A loss that raises counts as zero until the pass is over, so that the other ranks are not left waiting.
    """

    def __init__(
        self,
        loss: MiniBatchLoss,
        temperature: float,
        ahead: Tensor,
        scores: Tensor,
        router: RouterLoss | None,
        entropies: Tensor | None = None,
    ) -> None:
        """`ahead` marks the targets that an earlier pass gave `scores` for. It gave `entropies` for all or none."""
        self.whole, self.temperature, self.router = loss, temperature, router
        self._ahead, self._entropies = ahead, entropies
        self._known = torch.zeros(len(ahead)).masked_scatter_(ahead, scores)
        self._failure: Exception | None = None

    def over(self, targets: Tensor, logprobs: Callable[[], Tensor]) -> ChunkLoss:
        """The loss function for these edges of a tree.

        `logprobs` gives theirs, and is called only if the loss's figures need them.
        """
        needs_figures = self.whole.needs_figures and len(targets) > 0
        if needs_figures and not self._ahead[targets].all():
            self._known[targets] = torch.where(self._ahead[targets], self._known[targets], logprobs().detach().cpu())
        figures = self._guarded(lambda: self.whole.figures(self._known, self._entropies)) if needs_figures else None
        chunk_loss = self.whole.over(targets, figures)

        def loss(logprobs: Tensor, entropies: Tensor, edges: slice) -> Tensor:
            part = self._guarded(lambda: chunk_loss(logprobs, entropies, edges)) if len(logprobs) else None
            return logprobs.sum() * 0 if part is None else part

        return loss

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _guarded(self, compute: Callable[[], Tensor]) -> Tensor | None:
        try:
            return None if self._failure else compute()
        except Exception as error:
            self._failure = error
            return None
