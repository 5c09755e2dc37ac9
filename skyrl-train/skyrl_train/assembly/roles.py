"""Which models a run has."""

from skyrl_train.algorithms.estimators import ESTIMATORS
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.placement import Role


def roles_of(config: SkyRLConfig, command: str) -> list[Role]:
    has: dict[Role, bool] = {
        "policy": True,
        "ref": has_reference(config, command),
        "critic": has_critic(config, command),
    }
    return [role for role in has if has[role]]


def has_reference(config: SkyRLConfig, command: str) -> bool:
    return command == "dpo" or command == "rl" and config.trainer.algorithm.uses_kl


def has_critic(config: SkyRLConfig, command: str) -> bool:
    return command == "rl" and ESTIMATORS[config.trainer.algorithm.advantage_estimator].needs_critic
