"""Comparing a batch's sampler with the learner, before the first update."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from skyrl_train.controller.examples import Episode
from skyrl_train.controller.logprob_gap import GapAlarm
from skyrl_train.controller.probe import ENOUGH
from skyrl_train.controller.staleness import Staleness
from skyrl_train.learners.base import Example, Scorer
from skyrl_train.methods.tally import Tally


@dataclass(frozen=True)
class SamplerCheck:
    """On tokens of the current version a difference is a fault. On older ones it is staleness."""

    alarm: GapAlarm
    learner: Scorer
    temperature: float
    asynchronous: bool
    spare: Example | None  # tokens of the current version, to run if too few were among those scored

    def __call__(self, episodes: Sequence[Episode], scores: Tensor, scored: Tensor | slice, tally: Tally) -> None:
        """`scores` are the learner's logprobs of those of the episodes' tokens that `scored` picks."""
        sampled = torch.cat([_sampler_logprobs(episode.example) for episode in episodes])[scored]
        fresh = torch.cat([episode.fresh for episode in episodes])[scored]
        if unknown := bool(sampled.isnan().any()):
            self.alarm.cannot_check()
        if self.asynchronous:
            ages = torch.cat([episode.ages for episode in episodes])
            tally.update(Staleness.of(scores if unknown else sampled, scores, ages).metrics())
            tally.note("staleness/max_version_gap", int(ages.max()))
        if unknown:
            return
        sampled, scores = sampled[fresh], scores[fresh]
        if len(scores) < ENOUGH and self.spare is not None:
            [more] = tally.count(self.learner.forward([self.spare], self.temperature)).scores
            assert more is not None
            sampled, scores = torch.cat([sampled, _sampler_logprobs(self.spare)]), torch.cat([scores, more])
        if len(scores):
            tally.update(self.alarm.check(sampled, scores))


def _sampler_logprobs(example: Example) -> Tensor:
    assert example.sampler_logprobs is not None
    return example.sampler_logprobs
