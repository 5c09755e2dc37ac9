"""Chooses which prompts are played, from how they have done so far."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from skyrl_gym.data import Row
from skyrl_gym.rollout import describe
from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.error import TrainingError
from skyrl_train.rollout.prompt_queue import PromptRef
from skyrl_train.rollout.worker import TrainingGroup

REMEMBERED = 8  # groups of each prompt, unless the rule looks further back


class Play(NamedTuple):
    """How one group of a prompt did."""

    step: int
    epoch: int
    reward: float  # the mean
    pass_rate: float


@dataclass(frozen=True)
class PromptHistory:
    """What `choose_prompts` is told about a prompt whose turn has come."""

    step: int  # that is being sampled for, from 1
    epoch: int  # from 0
    plays: Sequence[Play]  # its latest groups, the oldest first


type ChoosePrompts = Callable[[Row, PromptHistory], Any]


class PromptChooser:
    """Applies the built-in rule, and then the user's hook. All that they go by is `plays`, which checkpoints keep."""

    def __init__(self, config: TrainerConfig, rows: Sequence[Row], hook: ChoosePrompts | None) -> None:
        self._after, self._rest, self._rows, self._hook = config.set_aside_after, config.set_aside_epochs, rows, hook
        self.plays: dict[int, list[Play]] = {}
        self.step = 1

    @property
    def patience(self) -> int:
        """After so many whole epochs without a prompt, waiting brings none back."""
        return (self._rest or 0) + 1

    def __call__(self, ref: PromptRef) -> bool:
        plays = self.plays.get(ref.row, [])
        if self._sets_aside(plays, ref.epoch):
            return False
        if self._hook is None:
            return True
        row = self._rows[ref.row]
        try:
            if (chosen := self._hook(row, PromptHistory(self.step, ref.epoch, tuple(plays)))) is not None:
                return bool(chosen)
        except Exception as error:
            raise TrainingError(f"choose_prompts failed on {row.origin}: {describe(error)}") from error
        raise TrainingError(f"choose_prompts must return True or False, and gave None for {row.origin}")

    def note(self, groups: Iterable[TrainingGroup]) -> None:
        for group in groups:
            if scored := group.scored:
                pass_rate = fmean(trajectory.success for trajectory in scored)
                play = Play(group.version + 1, group.ref.epoch, fmean(group.rewards), pass_rate)
                plays = [*self.plays.get(group.ref.row, ()), play]
                self.plays[group.ref.row] = plays[-max(REMEMBERED, self._after or 0) :]

    def _sets_aside(self, plays: Sequence[Play], epoch: int) -> bool:
        if self._after is None or len(plays) < self._after:
            return False
        rested = self._rest is not None and epoch > plays[-1].epoch + self._rest
        return not rested and {play.pass_rate for play in plays[-self._after :]} in ({0.0}, {1.0})
