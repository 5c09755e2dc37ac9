"""Runs a pass over a mini-batch for any learner: divides its trees among the replicas, and sums their outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from skyrl_train.learners.base import Example, ForwardOutput, Objective
from skyrl_train.learners.losses import MiniBatchLoss, PolicyLosses, ValueLoss, metric_means
from skyrl_train.models.cost import Cost
from skyrl_train.models.distributed import ALONE, Ranks
from skyrl_train.models.router_loss import RouterLoss
from skyrl_train.packing import FILLER, Tree, balance


@dataclass(frozen=True)
class Replicas:
    """The copies of a model that divide the batch, as one rank sees them."""

    ranks: Ranks = ALONE  # of all replicas
    index: int = 0
    count: int = 1
    reports: bool = True  # False on a rank whose outputs repeat those of another rank of its replica
    whole_trees: bool = True  # False if a tree's targets are divided among a replica's ranks, or among calls


@dataclass
class RankOutputs:
    """One rank's outputs from a pass. Summed over the ranks that report, they are the mini-batch's."""

    scores: Tensor  # an entry for each target of the mini-batch
    loads: Tensor | None = None  # [layers, experts], if the runner must add each layer's `expert_loads` to it
    entropies: Tensor | None = None  # for each target, if they are wanted
    entropy: float = 0.0
    loss: float = 0.0

    def add(self, targets: Tensor, scores: Tensor, entropies: Tensor | None = None, loss: Tensor | None = None) -> None:
        self.scores[targets] = scores.detach().float().cpu()
        if self.entropies is not None and entropies is not None:
            self.entropies[targets] = entropies.detach().float().cpu()
        self.entropy += 0.0 if entropies is None else entropies.sum().item()
        self.loss += 0.0 if loss is None else loss.item()


class Score(Protocol):
    def __call__(self, trees: Sequence[Tree], temperature: float, outputs: RankOutputs, /) -> None:
        """Runs this replica's trees without a gradient."""


type Train[Losses] = Callable[[Sequence[Tree], Losses, RankOutputs], None]
"""Runs this replica's trees and adds their gradient. Over trees and replicas, gradients are summed, never averaged."""


@dataclass(frozen=True)
class Passes:
    """Runs the scoring and training passes over a mini-batch.

    Every rank makes the same calls with the same mini-batch, and gets the same result.
    """

    score: Score
    cost: Cost
    budget: Callable[[int], int]  # nodes in a tree, given the longest sequence
    replicas: Replicas = field(default_factory=Replicas)
    backward_passes: int = 2  # the inputs' gradient, and unless the weights are frozen under an adapter, theirs
    router_coef: float = 0.0
    routers: tuple[int, int] = (0, 0)  # layers and experts
    size: Callable[[Tree], int] = len  # the tokens that go through the model for a tree

    def forward(self, examples: Sequence[Example], temperature: float) -> ForwardOutput:
        outputs, trees = self._score(examples, temperature)
        return ForwardOutput([*outputs.scores.split([*map(len, examples)])], *self._work(trees), outputs.entropy)

    def scores(self, examples: Sequence[Example], temperature: float) -> Tensor:
        """Those of all the targets, in order."""
        return self._score(examples, temperature)[0].scores

    def train_policy(
        self, examples: Sequence[Example], objective: Objective, train: Train[PolicyLosses]
    ) -> ForwardOutput:
        loss = MiniBatchLoss(examples, objective, may_skip=not self.router_coef)
        own, trees = self._deal(loss.examples)
        losses, ahead = self._look_ahead(loss, trees, objective.temperature)
        outputs = _nothing(loss.examples)
        train(own, losses, outputs)
        with self.replicas.ranks.together():
            losses.raise_failure()
        clipped, scored = self._sum(outputs, loss.clipped), iter(outputs.scores.split(loss.lengths.tolist()))
        scores = [next(scored) if needed else None for needed in loss.needed]
        metrics = metric_means(self.replicas.ranks.gather(loss.metric_totals if self.replicas.reports else {}))
        return ForwardOutput(scores, *self._work(ahead, trees), outputs.entropy, outputs.loss, clipped, *metrics)

    def train_critic(self, examples: Sequence[Example], objective: Objective, train: Train[ValueLoss]) -> ForwardOutput:
        (own, trees), outputs = self._deal(examples), _nothing(examples)
        train(own, ValueLoss(examples, objective), outputs)
        self._sum(outputs)
        return ForwardOutput([*outputs.scores.split([*map(len, examples)])], *self._work([], trees), loss=outputs.loss)

    def _look_ahead(
        self, loss: MiniBatchLoss, trees: Sequence[Tree], temperature: float
    ) -> tuple[PolicyLosses, list[Tree]]:
        """Prepares the policy loss, by first scoring the examples whose loss needs more than one tree can tell.

        That pass has no gradient.
        """
        wanted = torch.full((len(loss.examples),), bool(self.router_coef) or loss.needs_figures)
        scores_all = bool(self.router_coef) or loss.figures_need_entropy
        if loss.needs_figures and self.replicas.whole_trees and not scores_all and trees:
            wanted = _split_scopes(loss, trees)
        examples = [loss.examples[at] for at in wanted.nonzero()]
        outputs, ahead = self._score(
            examples, temperature, count_loads=bool(self.router_coef), keep_entropies=loss.figures_need_entropy
        )
        tokens = sum(int(tree.uses.sum()) for tree in ahead)
        router = None if outputs.loads is None else RouterLoss(self.router_coef, outputs.loads, tokens)
        scored = wanted.repeat_interleave(loss.lengths)
        return PolicyLosses(loss, temperature, scored, outputs.scores, router, outputs.entropies), ahead

    def _score(
        self,
        examples: Sequence[Example],
        temperature: float,
        *,
        count_loads: bool = False,
        keep_entropies: bool = False,
    ) -> tuple[RankOutputs, list[Tree]]:
        (own, trees), outputs = self._deal(examples), _nothing(examples)
        if trees:
            outputs.loads = torch.zeros(self.routers, dtype=torch.int64) if count_loads else None
            outputs.entropies = torch.zeros_like(outputs.scores) if keep_entropies else None
            with torch.no_grad():
                self.score(own, temperature, outputs)
            self._sum(outputs)
        return outputs, trees

    def _deal(self, examples: Sequence[Example]) -> tuple[list[Tree], list[Tree]]:
        """Packs the examples into trees.

        Returns this replica's trees, and those of all replicas without the fillers.
        """
        paths = [path for example in examples for path in example.paths]
        budget = self.budget(max((len(path.ids) for path in paths), default=0))
        shares = balance(paths, budget, self.replicas.count, self._cost)
        return shares[self.replicas.index], [tree for share in shares for tree in share if tree is not FILLER]

    def _cost(self, tree: Tree) -> int:
        return self.cost.forward(self.size(tree), tree.predictions, tree.pairs)

    def _sum(self, outputs: RankOutputs, clipped: int = 0) -> int:
        """Makes `outputs` the whole mini-batch's, and returns the sum of `clipped`."""
        totals = torch.tensor([outputs.entropy, outputs.loss, clipped], dtype=torch.float64)
        for part in (outputs.scores, outputs.loads, outputs.entropies, totals):
            if part is not None:
                self.replicas.ranks.sum(part if self.replicas.reports else part.zero_())
        outputs.entropy, outputs.loss = totals[:2].tolist()
        return int(totals[2])

    def _work(self, scored: Sequence[Tree], trained: Sequence[Tree] = ()) -> tuple[int, int]:
        """Tokens computed, and floating-point operations."""
        tokens = [sum(map(self.size, trees)) for trees in (scored, trained)]
        predictions = [sum(tree.predictions for tree in trees) for trees in (scored, trained)]
        ahead, forward = map(self.cost.forward, tokens, predictions)
        return sum(tokens), ahead + forward * (1 + self.backward_passes)


def _nothing(examples: Sequence[Example]) -> RankOutputs:
    return RankOutputs(torch.zeros(sum(map(len, examples))))


def _split_scopes(loss: MiniBatchLoss, trees: Sequence[Tree]) -> Tensor:
    """Whether each example's figures need more than one tree."""
    scopes = loss.scopes()
    scope_of_target = scopes.repeat_interleave(loss.lengths)
    in_trees = torch.cat([scope_of_target[tree.edge_targets].unique() for tree in trees])
    return in_trees.bincount(minlength=len(scopes))[scopes] > 1
