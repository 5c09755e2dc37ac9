"""On-policy distillation: has a teacher score the tokens that the policy drew.

Agarwal et al. 2024, "On-Policy Distillation of Language Models". The loss then takes the difference between the two
models' logprobs from each token's advantage.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from skyrl_gym.data import Row
from skyrl_train.compute import compute
from skyrl_train.config.trainer import teacher_of
from skyrl_train.learners.base import Example, Scorer
from skyrl_train.methods.base import StepMetrics
from skyrl_train.methods.examples import example_of, for_another_model
from skyrl_train.rollout.groups import Group

REVERSE_KL = "opd/reverse_kl"


@dataclass(frozen=True)
class Teachers:
    scorers: Mapping[str, Scorer]  # by role

    def logprobs(
        self, examples: Sequence[Example], rows: Sequence[Row], temperature: float, step_metrics: StepMetrics
    ) -> list[Tensor]:
        """Each example's logprobs under the teacher that its row names."""
        found: dict[int, Tensor | None] = {}
        roles = [teacher_of(row.extras) for row in rows]
        for role, scorer in self.scorers.items():
            if own := [at for at, each in enumerate(roles) if each == role]:
                result = scorer.forward(for_another_model([examples[at] for at in own]), temperature)
                found |= zip(own, step_metrics.count(result).scores, strict=True)
        return [scores for _, scores in sorted(found.items()) if scores is not None]

    async def evaluate(self, groups: Sequence[Group], temperature: float) -> dict[str, float]:
        """The mean of log μ − log T over held-out replies. If they are drawn and not greedy, that is the KL."""
        pairs = [(example_of(trajectory), group.row) for group in groups for trajectory in group.scored]
        if not (sampled := [each.sampler_logprobs for each, _ in pairs if each.sampler_logprobs is not None]):
            return {}
        examples, rows = zip(*pairs, strict=True)
        theirs = await compute(self.logprobs, examples, rows, temperature or 1.0, StepMetrics())
        return {"eval/all/reverse_kl": (torch.cat(sampled) - torch.cat(theirs)).mean().item()}
