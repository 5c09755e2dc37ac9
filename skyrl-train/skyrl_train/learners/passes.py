"""Runs a pass for any learner: packs a replica's share of a mini-batch into trees, and sums the ranks' outputs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from skyrl_train.learners.base import Example, ForwardOutput, Objective, Share
from skyrl_train.learners.dealer import Dealer, Run
from skyrl_train.learners.losses import MiniBatchLoss, PolicyLosses, ValueLoss, metric_means
from skyrl_train.models.cost import Cost
from skyrl_train.models.distributed import ALONE, Ranks
from skyrl_train.models.router_loss import RouterLoss
from skyrl_train.packing import FILLER, Tree, pack


@dataclass(frozen=True)
class Replicas:
    """The copies of a model that divide the batch, as one rank sees them."""

    ranks: Ranks = ALONE  # of all replicas
    index: int = 0
    count: int = 1
    whole_trees: bool = True  # False if a tree's targets are divided among a replica's ranks, or among calls
    group: Any = None  # the ranks of this replica, if it has several

    @classmethod
    def of(cls, index: int, count: int, *, whole_trees: bool) -> "Replicas":
        """Every rank of the default group calls it, with the replica that it belongs to."""
        ranks, group = Ranks.world(), None
        if ranks.count > count:
            indices = torch.zeros(ranks.count, dtype=torch.int64)
            indices[ranks.rank] = index
            group = _own_group(dist.group.WORLD, tuple(ranks.sum(indices).tolist()))
        return cls(ranks, index, count, whole_trees, group)

    @property
    def leads(self) -> bool:
        """Whether this is the rank that speaks for its replica."""
        return self.group is None or self.group.rank() == 0

    def sum_within(self, tensor: Tensor) -> None:
        if self.group is not None and tensor.numel():
            dist.all_reduce(tensor, group=self.group)


@functools.lru_cache(maxsize=3)
def _own_group(world: dist.ProcessGroup, indices: tuple[int, ...]) -> Any:
    members = [[rank for rank, each in enumerate(indices) if each == index] for index in sorted(set(indices))]
    return world if len(members) == 1 else dist.new_subgroups_by_enumeration(members, backend="gloo")[0]


@dataclass
class RankOutputs:
    """One rank's outputs from a pass. Summed over the ranks, they are the mini-batch's."""

    scores: Tensor  # an entry for each target of the replica's share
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
    """Runs the scoring and training passes. Every rank makes the same calls.

    Given its replica's `Share`, a rank gets that share's scores and the whole mini-batch's totals. If instead every
    rank is given the whole mini-batch, each takes its own share, and gets all the scores.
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
        if not isinstance(share := examples, Share):
            return self._dealer.forward(examples, self._on_own_share(self.forward, temperature))
        outputs, trees = self._score(share, temperature, keep_entropies=share.wants_entropies)
        entropies = None if outputs.entropies is None else _by_example(outputs.entropies, share)
        return ForwardOutput(
            _by_example(outputs.scores, share), *self._work(trees), outputs.entropy, entropies=entropies
        )

    def train_policy(
        self, examples: Sequence[Example], objective: Objective, train: Train[PolicyLosses]
    ) -> ForwardOutput:
        if not isinstance(share := examples, Share):
            score = self._on_own_share(self.forward, objective.temperature)
            trained = self._on_own_share(self.train_policy, objective, train)
            return self._dealer.train_policy(examples, objective, score, trained)
        loss, trees, outputs = MiniBatchLoss(share, objective), self._pack(share), _nothing(share)
        if objective.teacher_coef:  # which an empty share cannot tell
            loss.needs_teacher = bool(self.replicas.ranks.most(loss.needs_teacher and bool(share))[0])
        losses, ahead = self._look_ahead(loss, share, trees, objective.temperature)
        train(trees, losses, outputs)
        with self.replicas.ranks.together():
            losses.raise_failure()
        clipped = self._sum(outputs, loss.clipped)
        metrics = metric_means(self.replicas.ranks.gather(loss.metric_totals))
        scores = _by_example(outputs.scores, share)
        return ForwardOutput(scores, *self._work(ahead, trees), outputs.entropy, outputs.loss, clipped, *metrics)

    def train_critic(self, examples: Sequence[Example], objective: Objective, train: Train[ValueLoss]) -> ForwardOutput:
        if not isinstance(share := examples, Share):
            return self._dealer.train_critic(
                examples, objective, self._on_own_share(self.train_critic, objective, train)
            )
        trees, outputs = self._pack(share), _nothing(share)
        train(trees, ValueLoss(share, objective), outputs)
        self._sum(outputs)
        return ForwardOutput(_by_example(outputs.scores, share), *self._work([], trees), loss=outputs.loss)

    @property
    def _dealer(self) -> Dealer:
        return Dealer(self.replicas.count, self.budget, self.cost, may_skip=not self.router_coef)

    def _on_own_share(self, method: Callable[..., ForwardOutput], *arguments: Any) -> Run:
        replicas = self.replicas

        def run(shares: list[Share]) -> ForwardOutput:
            def gathered(own: Sequence[Any]) -> list[Any]:
                everyone = [*itertools.chain(*shares)]
                whole, first = _nothing(everyone).scores, sum(map(len, shares[: replicas.index]))
                places = _by_example(whole, everyone)[first:]
                for place, part in zip(places, own if replicas.leads else (), strict=False):
                    place.copy_(part)
                return _by_example(replicas.ranks.sum(whole), everyone)

            result = method(shares[replicas.index], *arguments)
            if replicas.count == 1:
                return result
            entropies = None if result.entropies is None else gathered(result.entropies)
            return replace(result, scores=gathered(result.scores), entropies=entropies)

        return run

    def _look_ahead(
        self, loss: MiniBatchLoss, share: Share, trees: Sequence[Tree], temperature: float
    ) -> tuple[PolicyLosses, list[Tree]]:
        """Prepares the policy loss, by first scoring the examples whose loss needs more than one tree can tell.

        That pass has no gradient.
        """
        wanted = torch.full((len(share),), bool(self.router_coef) or loss.needs_figures)
        scores_all = bool(self.router_coef) or loss.figures_need_entropy
        if loss.needs_figures and self.replicas.whole_trees and not scores_all and trees:
            wanted = _split_scopes(loss, trees)
        part = share if wanted.all() else Share((share[at] for at in wanted.nonzero()), budget=share.budget)
        outputs, ahead = self._score(
            part, temperature, count_loads=bool(self.router_coef), keep_entropies=loss.figures_need_entropy
        )
        router = None
        if outputs.loads is not None:
            [tokens] = self._over_replicas(sum(int(tree.uses.sum()) for tree in ahead))
            router = RouterLoss(self.router_coef, outputs.loads, tokens)
        scored = wanted.repeat_interleave(loss.lengths)
        return PolicyLosses(loss, temperature, scored, outputs.scores, router, outputs.entropies), ahead

    def _score(
        self, share: Share, temperature: float, *, count_loads: bool = False, keep_entropies: bool = False
    ) -> tuple[RankOutputs, list[Tree]]:
        trees, outputs = self._pack(share), _nothing(share)
        outputs.entropies = torch.zeros_like(outputs.scores) if keep_entropies else None
        if trees:
            outputs.loads = torch.zeros(self.routers, dtype=torch.int64) if count_loads else None
            with torch.no_grad():
                self.score(trees, temperature, outputs)
            self._sum(outputs)
        return outputs, trees

    def _pack(self, share: Share) -> list[Tree]:
        """Packs a share into trees. Every replica gets as many, since a sharded model's pass is a collective.

        A round takes as long as its dearest tree, so all replicas run theirs in the order of their cost.
        """
        budget = share.budget or self.budget(max((len(path.ids) for each in share for path in each.paths), default=0))
        trees, examples, first_target = list[Tree](), iter(share), 0
        for count in share.micro_batches or [len(share)]:
            paths = [path for example in itertools.islice(examples, count) for path in example.paths]
            trees += pack(paths, budget, first_target)
            first_target += sum(len(path.targets) for path in paths)
        if self.replicas.count == 1:
            return trees
        trees.sort(key=lambda tree: self.cost.forward(self.size(tree), tree.predictions, tree.pairs), reverse=True)
        return trees + [FILLER] * (self.replicas.ranks.most(len(trees))[0] - len(trees))

    def _sum(self, outputs: RankOutputs, clipped: int = 0) -> int:
        """Makes the scores the whole share's and the rest the whole mini-batch's, and returns the sum of `clipped`."""
        for part in (outputs.scores, outputs.entropies):
            if part is not None:
                self.replicas.sum_within(part)
        if outputs.loads is not None:
            self.replicas.ranks.sum(outputs.loads)
        totals = self.replicas.ranks.sum(torch.tensor([outputs.entropy, outputs.loss, clipped], dtype=torch.float64))
        outputs.entropy, outputs.loss = totals[:2].tolist()
        return int(totals[2])

    def _work(self, scored: Sequence[Tree], trained: Sequence[Tree] = ()) -> tuple[int, int]:
        """Tokens computed, and floating-point operations, by all replicas."""
        passes = [[tree for tree in trees if tree is not FILLER] for trees in (scored, trained)]
        counts = self._over_replicas(
            *(sum(map(self.size, trees)) for trees in passes),
            *(sum(tree.predictions for tree in trees) for trees in passes),
        )
        ahead, forward = map(self.cost.forward, counts[:2], counts[2:])
        return sum(counts[:2]), ahead + forward * (1 + self.backward_passes)

    def _over_replicas(self, *counts: int) -> list[int]:
        return self.replicas.ranks.sum(torch.tensor(counts) * self.replicas.leads).tolist()


def _nothing(examples: Sequence[Example]) -> RankOutputs:
    return RankOutputs(torch.zeros(sum(map(len, examples))))


def _by_example(values: Tensor, examples: Sequence[Example]) -> list[Any]:
    return [*values.split([*map(len, examples)])]


def _split_scopes(loss: MiniBatchLoss, trees: Sequence[Tree]) -> Tensor:
    """Whether each example's figures need more than one tree."""
    scopes = loss.scopes()
    scope_of_target = scopes.repeat_interleave(loss.lengths)
    in_trees = torch.cat([scope_of_target[tree.edge_targets].unique() for tree in trees])
    return in_trees.bincount(minlength=len(scopes))[scopes] > 1
