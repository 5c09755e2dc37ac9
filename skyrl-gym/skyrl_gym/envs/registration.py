"""The registry, which finds and makes environments by name."""

import difflib
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from skyrl_gym.copying import own_copy
from skyrl_gym.core import Env
from skyrl_gym.envs.env_config import EnvConfig
from skyrl_gym.envs.loading import load_callable
from skyrl_gym.error import RegistrationError
from skyrl_gym.tools.ownership import OwnedGroups, current_owner

__all__ = ["EnvSpec", "deregister", "register"]

ENTRY_POINT_GROUP = "skyrl_gym.envs"
_HUB_ID = re.compile(r"[\w-]+/[\w-]+(?:@[\w.+-]+)?")  # of a verifiers environment: owner/name@version
_VERIFIERS = "skyrl_gym.adapters.verifiers:from_verifiers"


@dataclass
class EnvSpec:
    """How to make an environment: `entry_point(**kwargs)`."""

    id: str
    entry_point: str | Callable[..., Any]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def load(self) -> Callable[..., Any]:
        """The class or function behind the entry point."""
        return load_callable(self.entry_point) if isinstance(self.entry_point, str) else self.entry_point

    def check_row(self, env_config: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        """Runs the environment's `check_row`, if it has one, on the settings that `make` would give it."""
        check = getattr(self.load(), "check_row", None)
        if check is None:
            return
        owned = OwnedGroups()  # of any environment that the check makes and throws away
        try:
            with owned.collecting():
                check(self._arguments({"env_config": env_config})["env_config"], extras)
        finally:
            owned.close()

    def _arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        arguments = {**self.kwargs, **given}
        if isinstance(settings := arguments.get("env_config"), Mapping):
            registered = self.kwargs.get("env_config")
            if isinstance(registered, Mapping):
                arguments["env_config"] = EnvConfig({**registered, **settings})
            else:
                arguments["env_config"] = registered if registered is not None and not settings else EnvConfig(settings)
        if "extras" in arguments:
            arguments["extras"] = own_copy(arguments["extras"])
        return arguments


registry: dict[str, EnvSpec] = {}


def register(id: str, entry_point: str | Callable[..., Any], kwargs: dict[str, Any] | None = None) -> None:
    """Registers an environment under `id`. `entry_point` is `"module:Class"`, `"file.py:Class"` or a callable."""
    if id in registry:
        raise RegistrationError(f"the environment '{id}' is already registered; deregister it first")
    if not (callable(entry_point) or isinstance(entry_point, str) and ":" in entry_point):
        raise RegistrationError(f"the entry point of '{id}' must be 'module:Class' or a callable, not {entry_point!r}")
    registry[id] = EnvSpec(id, entry_point, dict(kwargs or {}))


def deregister(id: str) -> None:
    del registry[spec(id).id]


def spec(id: str) -> EnvSpec:
    """The spec of an environment that is registered, or that an installed package offers."""
    if id not in registry:
        _discover()
    if id not in registry and _HUB_ID.fullmatch(id):
        registry[id] = EnvSpec(id, load_callable(_VERIFIERS)(id))
    if id not in registry:
        near = difflib.get_close_matches(id, registry, n=1)
        hint = f" Did you mean '{near[0]}'?" if near else ""
        raise RegistrationError(
            f"unknown environment '{id}'.{hint} Give one of {', '.join(sorted(registry))}, "
            "or module:Class, or file.py:Class"
        )
    return registry[id]


def resolve(name: str) -> EnvSpec:
    """The spec of a registered id, `module:Class` or `file.py:Class`.

    It can import any code, so give it names from the user's config, never from a data file or a request.
    """
    return EnvSpec(name, name) if ":" in name and name not in registry else spec(name)


def make(id: str | EnvSpec, **kwargs: Any) -> Any:
    """Makes an environment, with its own copies of `env_config` and `extras`."""
    found = id if isinstance(id, EnvSpec) else resolve(id)
    maker, arguments = found.load(), found._arguments(kwargs)
    if current_owner.get() is not None:
        return maker(**arguments)
    owned = OwnedGroups()  # outside an episode, the environment closes its tool groups itself
    try:
        with owned.collecting():
            env = maker(**arguments)
    except BaseException:
        owned.close()
        raise
    if owned.groups and isinstance(env, Env):
        env._owned_groups = owned
    return env


def known_ids() -> list[str]:
    _discover()
    return sorted(registry)


def pprint_registry() -> None:
    print("\n".join(known_ids()))


@functools.cache
def _discover() -> None:
    from importlib.metadata import entry_points  # slow to import, and most runs never get here

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        registry.setdefault(entry.name, EnvSpec(entry.name, entry.value))
