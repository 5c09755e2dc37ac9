"""Makes an environment from a plain reward function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput, ConversationType, ground_truth
from skyrl_gym.error import ConfigError, DataError
from skyrl_gym.given_settings import given_settings


def reward_env(function: Callable[..., Any]) -> type[BaseTextEnv]:
    """A one-turn environment whose reward is `function(reply, ...)`, which may be async. 1 or more is a success.

    Its other parameters are filled by name: `ground_truth`, `prompt`, `extras`, a setting, or a column of the row.
    """
    name = getattr(function, "__name__", type(function).__name__)
    parameters = {
        one.name: one
        for one in list(inspect.signature(function).parameters.values())[1:]
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }

    def arguments(env_config: Mapping[str, Any], extras: Mapping[str, Any]) -> dict[str, Any]:
        env_config = given_settings(env_config, parameters)
        if unknown := [key for key in env_config if key not in parameters]:
            raise ConfigError(f"the environment has no setting '{unknown[0]}': {name} has no such parameter")
        offered = {**extras, **env_config, "extras": extras, "prompt": None}
        if "ground_truth" in parameters:
            offered["ground_truth"] = ground_truth(extras)
        if missing := [key for key, one in parameters.items() if key not in offered and one.default is one.empty]:
            raise DataError(f"{name} takes '{missing[0]}', which is neither a setting nor a column of the row")
        return {key: offered[key] for key in parameters if key in offered}

    class RewardEnv(BaseTextEnv):
        def __init__(self, env_config: Mapping[str, Any] | None = None, extras: Mapping[str, Any] | None = None):
            super().__init__()
            self._arguments = arguments(env_config or {}, extras or {})

        @classmethod
        def check_row(cls, env_config: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
            arguments(env_config, extras)

        def init(self, prompt: ConversationType) -> tuple[ConversationType, dict[str, Any]]:
            if "prompt" in self._arguments:
                self._arguments["prompt"] = prompt
            return prompt, {}

        def step(self, action: str) -> Any:
            reward = function(action, **self._arguments)
            return _awaited(reward) if inspect.isawaitable(reward) else _scored(reward)

    RewardEnv.__name__ = RewardEnv.__qualname__ = name
    RewardEnv.__doc__, RewardEnv.__module__ = function.__doc__, function.__module__
    return RewardEnv


def _scored(reward: Any) -> BaseTextEnvStepOutput:
    success = hasattr(reward, "__float__") and bool(reward >= 1)
    return {"observations": [], "reward": reward, "done": True, "metadata": {"success": success}}


async def _awaited(reward: Any) -> BaseTextEnvStepOutput:
    return _scored(await reward)
