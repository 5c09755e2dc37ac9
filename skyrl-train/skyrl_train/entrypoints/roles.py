"""Which models a run has."""

from skyrl_train.algorithms.estimators import ESTIMATORS
from skyrl_train.config import SkyRLConfig


def has_reference(config: SkyRLConfig, command: str) -> bool:
    return command == "dpo" or command == "rl" and config.trainer.algorithm.uses_kl


def has_critic(config: SkyRLConfig, command: str) -> bool:
    return command == "rl" and ESTIMATORS[config.trainer.algorithm.advantage_estimator].needs_critic
