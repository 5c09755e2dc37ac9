"""Holds the settings that an environment receives as `env_config`."""

import copy
from collections.abc import Mapping
from typing import Any


class EnvConfig(dict[str, Any]):
    """A private copy of a mapping, readable by attribute and by key at every depth."""

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        for key, value in (settings or {}).items():
            self[key] = EnvConfig(value) if isinstance(value, Mapping) else copy.deepcopy(value)

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"no setting '{name}'; give it as environment.skyrl_gym.<id>.{name}") from None
