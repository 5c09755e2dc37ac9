"""Samples a group for each training prompt, and stops a run whose episodes keep failing."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from skyrl_gym.rollout import Trajectory, derive_seed
from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.error import TrainingError
from skyrl_train.generators.base import BatchMetadata
from skyrl_train.generators.samplers import Occupancy
from skyrl_train.rollout.groups import Group, GroupSource, describe_failures
from skyrl_train.rollout.prompt_queue import PromptRef

MIN_WINDOW = 256  # episodes


@dataclass(frozen=True, kw_only=True)
class TrainingGroup(Group):
    ref: PromptRef
    version: int  # the engine's when it began, so none of its tokens is older
    metrics: Mapping[str, float] = field(default_factory=dict)  # the generator's own


@dataclass(frozen=True)
class RolloutBatch:
    """The groups that one step takes."""

    kept: Sequence[TrainingGroup]  # to train on
    ended: Sequence[TrainingGroup]  # those, and the ones that failed or that dynamic sampling dropped
    metrics: Mapping[str, float]


class RolloutWorker:
    def __init__(self, source: GroupSource, config: TrainerConfig) -> None:
        self._source, self._seed, self._max_rate = source, config.seed, config.max_failure_rate
        # Failures often end sooner than the rest, so the window is several times all that can be in flight.
        in_flight = (config.max_staleness + 1) * config.train_batch_size * source.group_size
        self._recent = collections.deque[Group | None](maxlen=max(MIN_WINDOW, 4 * in_flight))  # None: scored
        self._failed, self._playing = 0, Occupancy()

    @property
    def engine_seconds(self) -> float:
        """How long the engine has had a request, or if the generator does not tell, an episode in flight."""
        requests = getattr(self._source.generator, "requests", None)
        return (isinstance(requests, Occupancy) and requests.seconds) or self._playing.seconds

    async def play(self, refs: Sequence[PromptRef], version: int) -> list[TrainingGroup]:
        seeded = [(ref.row, derive_seed(self._seed, "train", ref.epoch)) for ref in refs]
        with self._playing:
            groups, metrics = await self._source.play(seeded, BatchMetadata(version + 1, "train"))
        for group in groups:
            self._note(group)
        self._check()
        return [
            TrainingGroup(group.row, group.trajectories, group.retried, ref=ref, version=version, metrics=metrics)
            for ref, group in zip(refs, groups, strict=True)
        ]

    def origin(self, ref: PromptRef) -> str:
        return self._source.prompts[ref.row].origin

    def _note(self, group: Group) -> None:
        for failure in (trajectory.failure for trajectory in group.trajectories):
            if len(self._recent) == self._recent.maxlen:
                self._failed -= self._recent.popleft() is not None
            self._recent.append(replace(group, trajectories=[Trajectory(failure=failure)]) if failure else None)
            self._failed += failure is not None

    def _check(self) -> None:
        if self._failed >= self._max_rate * (self._recent.maxlen or 0):
            found = describe_failures(filter(None, self._recent), among=len(self._recent))
            raise TrainingError(f"too many fail (trainer.max_failure_rate is {self._max_rate:g}). Of late, {found}")


def nothing_scored(version: int, groups: Sequence[TrainingGroup]) -> TrainingError:
    """The error for a step in which no episode was scored.

    The step has not ended, so a resumed run samples these rows again.
    """
    return TrainingError(f"nothing could be scored at step {version + 1}: {describe_failures(groups)}")
