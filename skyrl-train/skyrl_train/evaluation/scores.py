"""From groups of episodes to a score with its uncertainty."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from skyrl_train.controller.groups import Group
from skyrl_train.dataset.prompts import short_name

_Z_95 = 1.959964


def source_of(group: Group) -> str:
    """The row's `data_source`, or else its environment. "all" is taken."""
    name = str(group.row.extras.get("data_source") or short_name(group.env_class)).replace("/", "_")
    return "all_" if name == "all" else name


def pass_at_k(samples: int, passes: int, k: int) -> float:
    """The unbiased estimate of Chen et al. 2021, "Evaluating Large Language Models Trained on Code"."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def confidence_interval(means: Sequence[float]) -> tuple[float, float]:
    """95%, from each prompt's mean, as a prompt's samples are not independent (Miller 2024, "Adding Error Bars").

    Scores that are all 0 or 1 get Wilson's interval, which stays inside [0, 1] and is not empty when all agree.
    """
    count, mean = len(means), fmean(means)
    if set(means) <= {0.0, 1.0}:
        pull = _Z_95**2 / count
        half = _Z_95 * math.sqrt((mean * (1 - mean) + pull / 4) / count)
        return max(0.0, (mean + pull / 2 - half) / (1 + pull)), min(1.0, (mean + pull / 2 + half) / (1 + pull))
    half = _Z_95 * stdev(means) / math.sqrt(count)
    low, high = (0.0, 1.0) if 0 <= min(means) <= max(means) <= 1 else (-math.inf, math.inf)
    return max(low, mean - half), min(high, mean + half)


def eval_metrics(groups: Sequence[Group]) -> dict[str, float]:
    sources: dict[str, list[Group]] = {"all": list(groups)}
    for group in groups:
        sources.setdefault(source_of(group), []).append(group)
    if len(envs := {group.env_class for group in groups}) > 1:  # a source may mix environments
        for env in sorted(envs):
            sources.setdefault(short_name(env), [group for group in groups if group.env_class == env])
    return {f"eval/{name}/{key}": value for name, part in sources.items() for key, value in _scores(part).items()}


def _scores(groups: Sequence[Group]) -> dict[str, float]:
    """Every prompt weighs the same. Failed episodes are counted, and are in no score."""
    scores: dict[str, float] = {"failed": sum(len(each.trajectories) - len(each.scored) for each in groups)}
    means = [fmean(group.rewards) for group in groups if group.rewards]
    if means:
        scores["avg_score"] = fmean(means)
    if len(means) > 1:
        scores["avg_score_low"], scores["avg_score_high"] = confidence_interval(means)
    counts = [(len(group.scored), sum(each.success for each in group.scored)) for group in groups]
    size = len(groups[0].trajectories)
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        if estimates := [pass_at_k(samples, passes, k) for samples, passes in counts if samples >= k]:
            scores[f"pass_at_{k}"] = fmean(estimates)
    return scores
