"""Settings that are checked when they are read."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Any, Self

import pydantic

from skyrl_gym.error import ConfigError
from skyrl_gym.given_settings import given_settings


class Settings(pydantic.BaseModel):
    """An environment's `env_config`. As it stands it accepts no key."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def read(cls, env_config: Mapping[str, Any] | None) -> Self:
        try:
            return cls.model_validate(given_settings(env_config, cls.model_fields))
        except pydantic.ValidationError as error:
            # A mistyped key also leaves the right one missing, and the typo is the better thing to show.
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            near = difflib.get_close_matches(key, cls._keys(), n=1)
            hint = f"did you mean '{near[0]}'?" if near else f"it has {', '.join(cls._keys()) or 'no settings'}"
            raise ConfigError(f"the environment has no setting '{key}'; {hint}")
        if problem["type"] == "missing":
            raise ConfigError(f"the environment needs the setting '{key}' (environment.skyrl_gym.<id>.{key})")
        raise ConfigError(
            f"the environment's setting '{key}' cannot be {reprlib.repr(problem['input'])}: {problem['msg']}"
        )

    @classmethod
    def _keys(cls) -> list[str]:
        keys = []
        for name, field in cls.model_fields.items():
            nested = isinstance(field.default, Settings)
            keys += [f"{name}.{inner}" for inner in field.default._keys()] if nested else [name]
        return keys
