"""Measures how stale a batch is, and from that decides how far sampling may run ahead of training."""

import math
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from skyrl_train.algorithms.kl import kl_estimate
from skyrl_train.config.trainer import TrainerConfig

MIN_RATIO, MAX_RATIO = 0.1, 0.9  # of the bound
# In batches ahead for each unit of error, since the score follows the batches ahead and not their share of the bound.
KP, KI, KD = 2.0, 1.0, 0.5
SMOOTHING = 0.3  # the newest score's weight


class Staleness(NamedTuple):
    """How far a batch's sampler was from the policy.

    Each figure is over tokens: the variance of whole sequences' weights would saturate on long replies.
    """

    kl: float  # of the policy before the batch's updates, from the sampler
    weight_variance: float  # of their ratio
    version_gap: float  # the mean

    @classmethod
    def of(cls, sampler_logprobs: Tensor, old_logprobs: Tensor, ages: Tensor) -> "Staleness":
        weights = (old_logprobs - sampler_logprobs).double().clamp(max=20).exp()
        kl = kl_estimate(sampler_logprobs, old_logprobs, "k3").mean().item()
        return cls(kl, weights.var(correction=0).item(), ages.double().mean().item())

    @property
    def score(self) -> float:
        """Flux's staleness score, from 0 to 1. A figure that is no number counts in full."""
        return 0.4 * min(1, self.kl / 0.1) + 0.3 * min(1, self.weight_variance / 2) + 0.3 * min(1, self.version_gap / 5)

    def metrics(self) -> dict[str, float]:
        return {f"staleness/{name}": value for name, value in (*self._asdict().items(), ("score", self.score))}


class StalenessControllerState(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    smoothed: float = 0.0  # the score
    integral: float = 1.0  # in batches, like the output
    output: float = 1.0


class StalenessController:
    """Decides how far sampling may run ahead of training.

    In `adaptive` mode it is a PID controller on the staleness score. The other modes keep one distance.
    """

    def __init__(self, config: TrainerConfig) -> None:
        self._config, self._bound, self._size = config.asynchrony, config.max_staleness, config.train_batch_size
        self._adaptive = self._bound > 0 and self._config.mode == "adaptive"
        self.state = StalenessControllerState()

    @property
    def ahead(self) -> int:
        """How many groups may be started beyond the next batch."""
        if self._adaptive:
            return 0 if self._synchronous else max(1, round(self._clamped(self.state.output) * self._size))
        return math.ceil(self._size * (self._config.oversampling if self._config.mode == "april" else self._bound))

    def observe(self, score: float) -> None:
        if not self._adaptive:
            return
        before = self.state
        smoothed = before.smoothed + SMOOTHING * (score - before.smoothed)
        error = self._config.target - smoothed
        integral = self._clamped(before.integral + KI * error)  # against windup
        output = integral + KP * error - KD * (smoothed - before.smoothed)
        self.state = StalenessControllerState(smoothed=smoothed, integral=integral, output=self._clamped(output))

    def metrics(self) -> dict[str, float]:
        metrics = {"control/batches_ahead": self.ahead / self._size}
        if self._adaptive:
            metrics["control/async_ratio"] = self._clamped(self.state.output) / self._bound
            metrics["control/synchronous"] = int(self._synchronous)
            metrics["control/smoothed_staleness"] = self.state.smoothed
            metrics |= {"control/target": self._config.target, "control/ceiling": self._config.ceiling}
        return metrics

    @property
    def _synchronous(self) -> bool:
        return self.state.smoothed > self._config.ceiling

    def _clamped(self, batches: float) -> float:
        return min(max(batches, MIN_RATIO * self._bound), MAX_RATIO * self._bound)
