"""Adapts a Gymnasium environment to our interface: one of text, or one that is played from its frames."""

import contextlib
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
    frames: bool = False  # the model sees what it renders, in place of its observations
    actions: list[str] = []  # names for a discrete action space, in its order. Unset: the numbers


class GymnasiumEnv(TaskEnv):
    """An environment of Gymnasium, named by the setting `id` and reset with the row's `seed`."""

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
        return [*prompt, self._shown(observation)], {}

    def step(self, action: str) -> BaseTextEnvStepOutput:
        self.turns += 1
        chosen: Any = stated_answer(action, "action")
        if named := _named_actions(self.settings, self.inner.action_space):
            chosen = {name.casefold(): each for name, each in named.items()}.get(chosen.strip(" .").casefold())
        if known := chosen is not None and chosen in self.inner.action_space:
            observation, reward, terminated, truncated, info = self.inner.step(chosen)
        else:
            observation, reward, terminated, truncated, info = "That is not an action here.", 0.0, False, False, {}
        self.total += float(reward)
        if terminated or truncated or self.turns >= self.max_turns:
            success = info.get("success", info.get("is_success", terminated and self.total > 0))
            return finish(bool(success), float(reward))
        if not known:
            return respond(observation)
        return {**respond("", float(reward)), "observations": [self._shown(observation)]}

    def close(self) -> None:
        if self.inner is not None:
            self.inner.close()

    def get_metrics(self) -> dict[str, Any]:
        return {"turns": self.turns}

    def _shown(self, observation: Any) -> dict[str, Any]:
        named = _named_actions(self.settings, self.inner.action_space)
        choices = f"Actions: {', '.join(named)}" if named else ""
        if not self.settings.frames:
            return {"role": "user", "content": f"{observation}\n{choices}" if named else observation}
        parts = [{"type": "image", "image": self.inner.render()}, {"type": "text", "text": choices}]
        return {"role": "user", "content": parts if named else parts[:1]}


def _named_actions(settings: GymnasiumSettings, space: Any) -> dict[str, int]:
    """Empty unless the space is discrete."""
    if not isinstance(space, require("gymnasium", extra="gymnasium").spaces.Discrete):
        return {}
    numbers = range(int(space.start), int(space.start + space.n))
    if settings.actions and len({name.casefold() for name in settings.actions}) != len(numbers):
        raise ConfigError(f"'{settings.id}' has {len(numbers)} actions, so `actions` needs as many different names")
    return dict(zip(settings.actions or map(str, numbers), numbers, strict=False))


def _make(settings: GymnasiumSettings) -> Any:
    gymnasium = require("gymnasium", extra="gymnasium")
    try:
        env = gymnasium.make(settings.id, **({"render_mode": "rgb_array"} if settings.frames else {}) | settings.kwargs)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise ConfigError(f"Gymnasium cannot make '{settings.id}': {error}") from None

    def is_text(space: Any) -> bool:
        return isinstance(space, gymnasium.spaces.Text) or getattr(space.dtype, "kind", None) == "U"

    with contextlib.ExitStack() as refusing:
        refusing.callback(env.close)
        if settings.frames and "rgb_array" not in env.metadata.get("render_modes", ()):
            raise ConfigError(f"'{settings.id}' renders no frames: its render_modes lack rgb_array")
        if not settings.frames and not is_text(space := env.observation_space):
            raise ConfigError(f"the observations of '{settings.id}' must be text, not {space}; or set frames=true")
        if not _named_actions(settings, space := env.action_space) and not is_text(space):
            raise ConfigError(f"the actions of '{settings.id}' must be text or discrete, not {space}")
        refusing.pop_all()
    return env
