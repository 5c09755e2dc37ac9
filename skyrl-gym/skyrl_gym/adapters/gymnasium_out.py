"""Adapts one of our environments to Gymnasium's interface."""

import string
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium

from skyrl_gym.data.row import Row
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.envs.registration import EnvSpec, resolve
from skyrl_gym.error import DataError
from skyrl_gym.rollout.text_episode import TextEpisode, message_text


class AnyText(gymnasium.spaces.Text):
    """A Gymnasium space that contains every string. Its samples are short and printable."""

    def __init__(self) -> None:
        super().__init__(64, min_length=0, charset=string.printable)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class TextGymnasium(gymnasium.Env[str, str]):
    """Runs one of our environments behind Gymnasium's `reset` and `step`.

    An observation is the text of the new messages. `info["messages"]` holds them with their roles.
    """

    def __init__(self, env: str | EnvSpec, rows: Sequence[Row], env_config: Mapping[str, Any]) -> None:
        if not rows:
            raise DataError("there are no rows")
        self.observation_space, self.action_space = AnyText(), AnyText()
        self._env_spec = env if isinstance(env, EnvSpec) else resolve(env)
        self._rows, self._env_config = rows, env_config
        self._episode: TextEpisode | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """Starts an episode on a random row, or on the row that `options={"row": 3}` chooses."""
        super().reset(seed=seed)
        self.close()
        index = (options or {}).get("row", int(self.np_random.integers(len(self._rows))))
        self._episode = TextEpisode(self._env_spec, self._rows[index], self._env_config)
        return _text(self._episode.prompt), {"row": index, "messages": self._episode.prompt}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("no episode is under way; call reset")
        step = self._episode.step(action)
        truncated = not step.done and self._episode.out_of_turns
        if step.done or truncated:
            self.close()
        info = {"messages": step.observations, "success": step.success}
        return _text(step.observations), step.reward, step.done, truncated, info

    def close(self) -> None:
        if self._episode is not None:
            self._episode.close()
            self._episode = None


def _text(messages: ConversationType) -> str:
    return "\n\n".join(map(message_text, messages))
