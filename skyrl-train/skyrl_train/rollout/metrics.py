"""Sums up a batch of episodes, as metrics and as samples to read."""

import collections
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any

from skyrl_gym.metrics import aggregate_for_environment
from skyrl_gym.rollout import Trajectory
from skyrl_train.dataset.prompts import short_name
from skyrl_train.rollout.groups import Group
from skyrl_train.tracking.episodes import text_alone
from skyrl_train.tracking.summary import OWN_REWARD_METRICS
from skyrl_train.tracking.text import shorten

logger = logging.getLogger(__name__)

OUTCOMES = ("solved", "wrong_answers", "context_overflows", "cut", "timeouts", "errors")
SAMPLE_CHARACTERS = 4000  # of each message


def outcome_of(trajectory: Trajectory) -> str:
    kind = trajectory.failure and trajectory.failure.kind
    if kind == "timeout":
        return "timeouts"
    if trajectory.success:
        return "solved"
    if kind == "prompt_too_long" or trajectory.ended_by in ("max_input_length", "max_sequence_length"):
        return "context_overflows"
    return "errors" if kind else "cut" if trajectory.masked else "wrong_answers"


def rollout_metrics(groups: Sequence[Group], envs: Collection[str]) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    replies = [turn.reply for trajectory in trajectories for turn in trajectory.turns]
    metrics: dict[str, float] = {
        "rollout/failed": sum(trajectory.failure is not None for trajectory in trajectories),
        "tokens/sampled": sum(len(reply.ids) for reply in replies),
        **_mean("reward/avg_raw_reward", (reward for group in groups for reward in group.rewards)),
        **_mean("reward/uniform_groups", (group.uniform for group in groups)),
        **_mean("rollout/reply_length", (len(reply.ids) for reply in replies)),
        **_mean("rollout/cut_off", (reply.stop_reason == "length" for reply in replies)),
    }
    return metrics | reward_part_metrics(groups) | environment_metrics(groups, envs)


def reward_part_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """The mean of each named part of the reward, over the scored episodes that have it."""
    means = mean_metrics(trajectory.reward_parts for group in groups for trajectory in group.scored)
    return {f"reward/{name}{'_part' * (name in OWN_REWARD_METRICS)}": mean for name, mean in means.items()}


def environment_metrics(groups: Sequence[Group], envs: Collection[str]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for env_class, episodes in _by_environment(groups).items():
        name = short_name(env_class)
        metrics |= {f"episodes/{name}/{key}": value for key, value in episode_counts(episodes).items()}
        if env_class in envs:
            prefix = f"environment/{name}/" if len(envs) > 1 else "environment/"
            metrics |= {f"{prefix}{key}": value for key, value in _own_metrics(env_class, episodes).items()}
    return metrics


def episode_counts(episodes: Sequence[Trajectory]) -> dict[str, float]:
    """Counts episodes, their turns and their outcomes.

    Each episode has one outcome. Tool errors are counted apart, as an episode goes on after one.
    """
    outcomes = collections.Counter(map(outcome_of, episodes))
    return {
        "count": len(episodes),
        "scored": sum(episode.failure is None for episode in episodes),
        **_mean("avg_reward", (episode.reward for episode in episodes if episode.reward is not None)),
        "turns": sum(len(episode.turns) for episode in episodes),
        **{key: sum(_number(each.metrics.get(key)) for each in episodes) for key in ("tool_calls", "tool_errors")},
        **{outcome: outcomes[outcome] for outcome in OUTCOMES},
    }


def mean_metrics(reports: Iterable[Mapping[str, float]]) -> dict[str, float]:
    values = collections.defaultdict[str, list[float]](list)
    for report in reports:
        for key, value in report.items():
            values[key].append(value)
    return {key: fmean(each) for key, each in values.items()}


def pick_samples(groups: Sequence[Group], phase: str) -> list[dict[str, Any]]:
    """Picks episodes to show: for each environment, those with the lowest and highest reward, and one that failed."""
    samples = []
    for env_class, episodes in _by_environment(groups).items():
        scored = sorted((each for each in episodes if each.failure is None), key=lambda each: each.reward or 0.0)
        failed = [each for each in episodes if each.failure is not None]
        for episode in (*scored[:1], *scored[1:][-1:], *failed[:1]):
            messages = [
                {"role": str(each.get("role")), "content": _cut(each.get("content"))} for each in episode.messages
            ]
            samples.append(
                {
                    "phase": phase,
                    "env": short_name(env_class),
                    "reward": episode.reward,
                    **({"reward_parts": episode.reward_parts} if episode.reward_parts else {}),
                    "outcome": outcome_of(episode),
                    "failure": episode.failure and _cut(episode.failure.message),
                    "messages": messages,
                }
            )
    return samples


def _by_environment(groups: Iterable[Group]) -> dict[str, list[Trajectory]]:
    episodes: dict[str, list[Trajectory]] = {}
    for group in groups:
        episodes.setdefault(group.env_class, []).extend(group.trajectories)
    return episodes


def _own_metrics(env_class: str, episodes: Sequence[Trajectory]) -> dict[str, float]:
    reports = [episode.metrics for episode in episodes if episode.failure is None]
    try:
        joined = aggregate_for_environment(env_class, reports) if reports else {}
        return {key: float(value) for key, value in joined.items() if isinstance(value, Real)}
    except Exception as error:  # a mistake in a figure is no reason to lose the batch
        logger.warning("%s.aggregate_metrics raised %r", short_name(env_class), error)
        return {}


def _mean(key: str, values: Iterable[float]) -> dict[str, float]:
    """The values' mean, as a metric. A mean of nothing is absent, not zero."""
    return {key: fmean(listed)} if (listed := list(values)) else {}


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) else 0


def _cut(content: Any) -> str:
    return shorten(str(text_alone(content)), SAMPLE_CHARACTERS)
