"""Adapts our environments to Gymnasium, and those of Gymnasium, verifiers and OpenEnv to our interface.

The last three are reached by id: `gymnasium`, `owner/name` and `openenv`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from skyrl_gym.adapters.outside import require
from skyrl_gym.data.row import Row
from skyrl_gym.envs.registration import EnvSpec

__all__ = ["to_gymnasium"]


def to_gymnasium(env: str | EnvSpec, rows: Sequence[Row], env_config: Mapping[str, Any] | None = None) -> Any:
    """Wraps one of our environments as a `gymnasium.Env` whose observations and actions are text.

    Each `reset` draws one of the rows.
    """
    require("gymnasium", extra="gymnasium")
    from skyrl_gym.adapters.gymnasium_out import TextGymnasium

    return TextGymnasium(env, rows, env_config or {})
