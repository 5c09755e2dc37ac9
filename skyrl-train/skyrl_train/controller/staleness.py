"""Measuring how far a batch's sampler is from the policy."""

from typing import NamedTuple

from torch import Tensor

from skyrl_train.algorithms.kl import kl_estimate


class Staleness(NamedTuple):
    """Each figure is over tokens: the variance of whole sequences' weights would saturate on long replies."""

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
        """Flux's, from 0 to 1. A figure that is no number counts in full."""
        return 0.4 * min(1, self.kl / 0.1) + 0.3 * min(1, self.weight_variance / 2) + 0.3 * min(1, self.version_gap / 5)

    def metrics(self) -> dict[str, float]:
        return {f"staleness/{name}": value for name, value in (*self._asdict().items(), ("score", self.score))}
