"""Deciding how far sampling runs ahead."""

import math

from pydantic import BaseModel, ConfigDict

from skyrl_train.config.trainer import TrainerConfig

MIN_RATIO, MAX_RATIO = 0.1, 0.9  # of the bound
# In batches ahead for each unit of error, since the score follows the batches ahead and not their share of the bound.
KP, KI, KD = 2.0, 1.0, 0.5
SMOOTHING = 0.3  # the newest score's weight


class PacerState(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    smoothed: float = 0.0  # the score
    integral: float = 1.0  # in batches, like the output
    output: float = 1.0


class Pacer:
    """In `adaptive` mode, a PID controller on the staleness score. The other modes keep one distance."""

    def __init__(self, config: TrainerConfig) -> None:
        self._config, self._bound, self._size = config.asynchrony, config.max_staleness, config.train_batch_size
        self._adaptive = self._bound > 0 and self._config.mode == "adaptive"
        self.state = PacerState()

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
        self.state = PacerState(smoothed=smoothed, integral=integral, output=self._clamped(output))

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
