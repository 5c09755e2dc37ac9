"""Reads an `env_config` in each form that callers give it. It is apart from `settings`, which imports pydantic."""

import reprlib
from collections.abc import Container, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from skyrl_gym.error import ConfigError


def given_settings(env_config: Any, known: Container[str]) -> dict[str, Any]:
    """An `env_config` as a dict. It may be a mapping, or an object with attributes.

    Public SkyRL's users put `env_class` among the settings. The environment is chosen by then, so it is left out.
    """
    if env_config is None or isinstance(env_config, Mapping):
        given = dict(env_config or {})
    elif type(env_config).__module__ == "builtins":
        raise ConfigError(f"env_config must be a mapping or an object with attributes, not {reprlib.repr(env_config)}")
    else:
        given = _attributes(env_config)
    return {key: value for key, value in given.items() if key != "env_class" or key in known}


def _attributes(settings: Any) -> dict[str, Any]:
    if hasattr(settings, "model_dump"):  # pydantic's, which is slow to import
        return dict(settings)
    found = {name: getattr(settings, name) for name in dir(settings) if not name.startswith("_")}
    return {
        name: _attributes(value) if isinstance(value, SimpleNamespace) or is_dataclass(value) else value
        for name, value in found.items()
        if not callable(value)
    }
