"""Things chosen by name in the config."""

from collections.abc import Callable
from typing import Any

from skyrl_train.error import ConfigError


class Registry[Entry]:
    def __init__(self, key: str) -> None:
        self._key = key  # the config key that chooses among the entries
        self._entries: dict[str, Entry] = {}
        self._definitions: dict[str, tuple[str, str]] = {}

    def add(self, name: str, entry: Entry, function: Callable[..., Any]) -> None:
        """Registers an entry under `name`.

        The same function may come again, as it does when a notebook's cell is run twice.
        """
        definition = function.__module__, getattr(function, "__qualname__", "")
        if self._definitions.setdefault(name, definition) != definition:
            raise ConfigError(f"'{name}' is already registered for {self._key}")
        self._entries[name] = entry

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            raise ConfigError(f"{self._key}: unknown name '{name}'; choose from {', '.join(sorted(self._entries))}")
        return self._entries[name]
