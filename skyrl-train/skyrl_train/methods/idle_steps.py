"""Finds out whether a batch of episodes can teach the policy anything, and if not, why."""

from collections.abc import Sequence

from skyrl_train.algorithms.estimators import ESTIMATORS
from skyrl_train.config import SkyRLConfig
from skyrl_train.methods.examples import ScoredEpisode
from skyrl_train.rollout.groups import Group, is_cut_off
from skyrl_train.tracking.notices import IDLE


def idle_metrics(
    kept: Sequence[Sequence[ScoredEpisode]], ended: Sequence[Group], config: SkyRLConfig
) -> dict[str, float]:
    """A metric for each reason why a step learns nothing from its rewards. There are none if it learns something.

    `kept` are the groups to train on. `ended` also has those that dynamic sampling dropped.
    """
    if _teaches(kept, config) or not (episodes := [episode for group in ended for episode in group.scored]):
        return {}
    untrained = bool(kept) and not any(episode.trained for group in kept for episode in group)
    solved = not untrained and all(episode.success for episode in episodes)
    cut_off = not solved and 2 * sum(map(is_cut_off, episodes)) > len(episodes)
    masked = 2 * sum(each.masked or each.ended_by == "max_sequence_length" for each in episodes) > len(episodes)
    causes = {
        "cut_off": cut_off and not masked,
        "overlong_filtering": config.generator.apply_overlong_filtering and (cut_off or untrained) and not masked,
        "masked": masked,
        "same_reward": not solved and all(group.uniform for group in ended),
        "solved": solved,
    }
    return {IDLE + cause: 1 for cause in [*filter(causes.get, causes)] or ["masked" if untrained else "same_reward"]}


def _teaches(kept: Sequence[Sequence[ScoredEpisode]], config: SkyRLConfig) -> bool:
    algorithm = config.trainer.algorithm
    trained = [group for group in kept if any(episode.trained for episode in group)]
    if not trained:
        return False
    if config.trainer.teacher.by_role():
        return True
    if algorithm.uses_kl and config.trainer.ref.model.path not in (None, config.trainer.policy.model.path):
        return True  # the reference is a teacher
    if ESTIMATORS[algorithm.advantage_estimator].min_group_size > 1:
        return any(len({episode.reward for episode in group}) > 1 for group in trained)
    rewards = [episode.reward for group in kept for episode in group]
    return len(rewards) == 1 or len(set(rewards)) > 1
