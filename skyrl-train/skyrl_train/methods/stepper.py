"""Optimizer steps, and what a gradient that is not finite means for the run."""

import logging
import math

from skyrl_train.error import TrainingError
from skyrl_train.learners.base import Trainable
from skyrl_train.methods.tally import Tally

logger = logging.getLogger(__name__)

MAX_SKIPPED = 5  # in a row


class Stepper:
    def __init__(self, role: str) -> None:
        self._role, self._skipped = role, 0

    def step(self, learner: Trainable, lr: float, tally: Tally) -> None:
        norm = learner.optim_step(lr)
        if norm is None or math.isfinite(norm):
            self._skipped = 0
            tally.note(f"{self._role}/grad_norm", norm)
            return
        self._skipped += 1
        if self._skipped == MAX_SKIPPED:
            raise TrainingError(
                f"the {self._role}'s gradient was not finite {MAX_SKIPPED} times in a row, and none was applied. "
                "Check the rewards' scale and any loss of your own, or lower the learning rate"
            )
        logger.warning("the %s's gradient is not finite, so its update is skipped", self._role)
        tally.add(f"{self._role}/skipped_updates")
