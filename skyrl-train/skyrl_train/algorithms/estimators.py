"""From rewards to advantages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float64, Int64
from torch import Tensor

from skyrl_train.algorithms.registry import Registry
from skyrl_train.config import AlgorithmConfig
from skyrl_train.error import TrainingError

type PerToken = Sequence[Float64[Tensor, " sampled"]]  # for each episode


@dataclass(frozen=True)
class Episodes:
    """Scored episodes. Failed ones are left out, so a group may have just one. Only sampled tokens are here."""

    rewards: Float64[Tensor, " episodes"]
    token_rewards: PerToken  # the same rewards, each turn's on its last token
    values: PerToken = ()  # the critic's, if the estimator asks for one

    @property
    def lengths(self) -> Int64[Tensor, " episodes"]:
        return torch.tensor([len(rewards) for rewards in self.token_rewards], dtype=torch.int64)

    def __getitem__(self, span: slice) -> "Episodes":
        return Episodes(self.rewards[span], self.token_rewards[span], self.values[span])


type EstimatorFunction = Callable[[Episodes, AlgorithmConfig], Float64[Tensor, " episodes"] | PerToken]


@dataclass(frozen=True)
class Estimator:
    name: str
    function: EstimatorFunction
    over: Literal["group", "batch"]
    min_group_size: int
    needs_critic: bool

    def __call__(self, batch: Episodes, group_sizes: Sequence[int], config: AlgorithmConfig) -> PerToken:
        """Each token's advantage. The batch holds its groups one after another."""
        advantages: list[Tensor] = []
        for size in group_sizes if self.over == "group" else [sum(group_sizes)]:
            advantages += self._of(batch[len(advantages) : len(advantages) + size], config)
        return standardise(advantages) if config.advantage_batch_normalize else advantages

    def _of(self, episodes: Episodes, config: AlgorithmConfig) -> list[Tensor]:
        lengths = episodes.lengths.tolist()
        if len(lengths) < self.min_group_size:
            return [torch.zeros_like(rewards) for rewards in episodes.token_rewards]
        given = self.function(episodes, config)
        try:
            advantages = [torch.as_tensor(each).double().expand(n) for each, n in zip(given, lengths, strict=True)]
        except (RuntimeError, TypeError, ValueError) as error:
            raise TrainingError(f"the estimator '{self.name}' must give a number an episode, or a token") from error
        if not torch.cat([each[:1] if each.stride() == (0,) else each for each in advantages]).isfinite().all():
            raise TrainingError(f"the estimator '{self.name}' is not finite on the rewards {episodes.rewards.tolist()}")
        return advantages


ESTIMATORS = Registry[Estimator]("trainer.algorithm.advantage_estimator")


def register_advantage_estimator[Function: EstimatorFunction](
    name: str, *, over: Literal["group", "batch"] = "group", min_group_size: int = 1, needs_critic: bool = False
) -> Callable[[Function], Function]:
    """Registers an advantage estimator under `name`.

    The function gets one group, or the whole batch. It returns an advantage for each episode, or for each token.

    A config with groups under `min_group_size` is refused, and a group that failures shrink below it gets zeros.
    """

    def register(function: Function) -> Function:
        ESTIMATORS.add(name, Estimator(name, function, over, min_group_size, needs_critic), function)
        return function

    return register


@register_advantage_estimator("grpo", min_group_size=2)
def grpo(group: Episodes, config: AlgorithmConfig) -> Tensor:
    """The reward less the group's mean, over its standard deviation.

    Shao et al. 2024, "DeepSeekMath". Without the division it is Dr. GRPO (Liu et al. 2025).
    """
    centred = _centre(group.rewards)
    return centred / (centred.std() + 1e-6) if config.grpo_norm_by_std else centred


@register_advantage_estimator("rloo", min_group_size=2)
def rloo(group: Episodes, config: AlgorithmConfig) -> Tensor:
    """The reward less the mean of the others. Ahmadian et al. 2024, "Back to Basics"."""
    size = len(group.rewards)
    return _centre(group.rewards) * size / (size - 1)


@register_advantage_estimator("opo", min_group_size=2)
def opo(group: Episodes, config: AlgorithmConfig) -> Tensor:
    """The reward less a weighted mean of the group's.

    The baseline weighs each episode by its length. Hao et al. 2025, "On-Policy RL with Optimal Reward Baseline".
    """
    centred = _centre(group.rewards)
    return centred - (group.lengths * centred).sum() / group.lengths.sum().clamp(min=1)


@register_advantage_estimator("reinforce", over="batch")
def reinforce(batch: Episodes, config: AlgorithmConfig) -> PerToken:
    """Each token's return. Williams 1992."""
    return [_discounted_sums(rewards, config.gamma) for rewards in batch.token_rewards]


@register_advantage_estimator("reinforce++", over="batch")
def reinforce_plus_plus(batch: Episodes, config: AlgorithmConfig) -> PerToken:
    """Each token's return, standardised over the batch. Hu et al. 2025, "REINFORCE++"."""
    return standardise(reinforce(batch, config))


@register_advantage_estimator("gae", over="batch", needs_critic=True)
def gae(batch: Episodes, config: AlgorithmConfig) -> PerToken:
    """Generalised advantage estimation.

    Schulman et al. 2016. A turn's last token leads to the next turn's first, and nothing follows the episode.
    """
    advantages = []
    for rewards, values in zip(batch.token_rewards, batch.values, strict=True):
        following = torch.cat([values, values.new_zeros(1)])[1:]
        advantages.append(_discounted_sums(rewards + config.gamma * following - values, config.gamma * config.lambd))
    return advantages


def value_targets(batch: Episodes, config: AlgorithmConfig) -> PerToken:
    """The λ-returns, which the critic learns."""
    return [advantages + values for advantages, values in zip(gae(batch, config), batch.values, strict=True)]


def standardise(parts: PerToken) -> PerToken:
    joined = torch.cat([torch.empty(0, dtype=torch.float64), *parts])
    if len(joined) < 2:
        return [torch.zeros_like(part) for part in parts]
    centred = _centre(joined)
    return (centred / (centred.std() + 1e-6)).split([len(part) for part in parts])


def _centre(rewards: Tensor) -> Tensor:
    # A mean of equal floats can round away from them. Differences from the first are exactly zero.
    shifted = rewards - rewards[0]
    return shifted - shifted.mean()


def _discounted_sums(terms: Tensor, discount: float) -> Tensor:
    sums, total = [], 0.0
    for term in reversed(terms.tolist()):
        total = term + discount * total
        sums.append(total)
    return torch.tensor(sums[::-1], dtype=torch.float64)
