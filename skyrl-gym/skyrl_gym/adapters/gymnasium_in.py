"""Adapts a Gymnasium environment whose observations and actions are text to our interface."""

from collections.abc import Iterator, Mapping
from typing import Any

from skyrl_gym.adapters.outside import read_seed, require, seeded_rows
from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ConversationType
from skyrl_gym.envs.task_env import TaskEnv, finish, respond, stated_answer
from skyrl_gym.error import ConfigError
from skyrl_gym.settings import Settings


class GymnasiumSettings(Settings):
    id: str  # as `gymnasium.make` takes it: `Name-v0`, or `module:Name-v0` to import the module that registers it
    kwargs: dict[str, Any] = {}


class GymnasiumEnv(TaskEnv):
    """A text environment of Gymnasium, named by the setting `id` and reset with the row's `seed`."""

    settings_class = GymnasiumSettings
    default_max_turns = 20
    _checked: set[str] = set()
    inner: Any = None
    total = 0.0

    @classmethod
    def generate_rows(cls, split: str, count: int | None) -> Iterator[dict[str, Any]]:
        return seeded_rows(split, count, "You are playing a text game. Reply to each message with your action alone.")

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> int | None:
        if repr(settings) not in cls._checked:
            _make(settings).close()
            cls._checked.add(repr(settings))
        return read_seed(extras)

    def init(self, prompt: ConversationType) -> tuple[ConversationType, dict[str, Any]]:
        self.inner = _make(self.settings)
        observation, _ = self.inner.reset(seed=self.truth)
        return [*prompt, {"role": "user", "content": observation}], {}

    def step(self, action: str) -> BaseTextEnvStepOutput:
        self.turns += 1
        action = stated_answer(action, "action")
        if action in self.inner.action_space:
            observation, reward, terminated, truncated, info = self.inner.step(action)
        else:
            observation, reward, terminated, truncated, info = "That is not an action here.", 0.0, False, False, {}
        self.total += float(reward)
        if terminated or truncated or self.turns >= self.max_turns:
            success = info.get("success", info.get("is_success", terminated and self.total > 0))
            return finish(bool(success), float(reward))
        return respond(observation, float(reward))

    def close(self) -> None:
        if self.inner is not None:
            self.inner.close()

    def get_metrics(self) -> dict[str, Any]:
        return {"turns": self.turns}


def _make(settings: GymnasiumSettings) -> Any:
    gymnasium = require("gymnasium", extra="gymnasium")
    try:
        env = gymnasium.make(settings.id, **settings.kwargs)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise ConfigError(f"Gymnasium cannot make '{settings.id}': {error}") from None
    for space in (env.observation_space, env.action_space):
        if not isinstance(space, gymnasium.spaces.Text) and getattr(space.dtype, "kind", None) != "U":
            env.close()
            raise ConfigError(f"the observations and actions of '{settings.id}' must be text, not {space}")
    return env
