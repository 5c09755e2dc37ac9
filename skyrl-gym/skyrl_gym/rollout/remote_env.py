"""Runs an episode's environment in a worker process. Only its calls go there: tokens and the sampler stay here."""

import contextlib
import dataclasses
import functools
import logging
import pickle
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.envs.loading import load_module, loaded_files
from skyrl_gym.envs.registration import EnvSpec, registry
from skyrl_gym.error import Error, RegistrationError
from skyrl_gym.isolation import Remote, Workers
from skyrl_gym.isolation.server import REGISTERED_BY_IMPORTS
from skyrl_gym.rollout.env_session import EnvSession, Step
from skyrl_gym.tools.counts import episode_counts

logger = logging.getLogger(__name__)

# A result; the tool counts so far; whether there are tools; whether the episode's end runs no code of the user's.
type _Answer = tuple[Any, dict[str, int], bool, bool]

_recipes: weakref.WeakKeyDictionary[Workers, dict[str, tuple[EnvSpec, bytes]]] = weakref.WeakKeyDictionary()


class RemoteSession:
    """Stands in for the `EnvSession` that a worker holds."""

    def __init__(self, workers: Workers, spec: EnvSpec, timeout: float, attempt: int) -> None:
        known = _recipes.setdefault(workers, {})
        if spec.id not in known or known[spec.id][0] is not spec and known[spec.id][0] != spec:
            known[spec.id] = spec, _recipe(spec)
        self.has_tools = self._has_no_epilogue = self._has_ended = False
        self._id, self._timeout = spec.id, timeout
        self._remote, self._counts = Remote(workers, known[spec.id][1], attempt), episode_counts.get()

    async def start(
        self, prompt: ConversationType, extras: Mapping[str, Any], env_config: Mapping[str, Any]
    ) -> tuple[ConversationType, list[dict[str, Any]] | None]:
        return await self._call("init", "start", self._timeout, prompt, extras, env_config)

    async def step(self, action: str) -> Step:
        return await self._call("step", "step", action)

    async def metrics(self) -> dict[str, Any]:
        self._has_ended = True
        return {} if self._has_no_epilogue else await self._call("get_metrics", "metrics")

    async def close(self) -> None:
        if self._has_ended and self._has_no_epilogue:  # which halves the round trips of a one-turn episode
            return self._remote.close_later()
        try:
            if answer := await self._remote.close(f"{self._id}.close", self._timeout):
                self._take(answer)
        except Error as error:
            logger.warning("closing %s failed: %s", self._id, error)

    async def _call(self, name: str, method: str, *arguments: Any) -> Any:
        return self._take(await self._remote.call(f"{self._id}.{name}", self._timeout, method, *arguments))

    def _take(self, answer: _Answer) -> Any:
        result, counts, self.has_tools, self._has_no_epilogue = answer
        if self._counts is not None:
            self._counts |= counts
        return result


class _Hosted:
    """The worker's side."""

    def __init__(self, spec: EnvSpec) -> None:
        self._spec, self._counts = spec, {"tool_calls": 0, "tool_errors": 0}
        episode_counts.set(self._counts)

    async def start(self, timeout: float, *arguments: Any) -> Any:
        self._session = EnvSession(self._spec, timeout)
        return self._answer(await self._session.start(*arguments))

    async def step(self, action: str) -> Any:
        return self._answer(await self._session.step(action))

    async def metrics(self) -> Any:
        return self._answer({name: _portable(value) for name, value in (await self._session.metrics()).items()})

    async def close(self) -> Any:
        if not hasattr(self, "_session"):
            return None
        await self._session.close()
        return self._answer(None)

    def _answer(self, result: Any) -> _Answer:
        session = self._session
        return result, self._counts, session.has_tools, not session.has_epilogue


def _portable(value: Any) -> Any:
    """The value, or its text if it cannot leave this process. A metric is no reason to fail an episode."""
    with contextlib.suppress(Exception):
        pickle.dumps(value)
        return value
    return dict(value) if isinstance(value, Mapping) else repr(value)


def _recipe(spec: EnvSpec) -> bytes:
    """Packs an environment for a worker: by name where it has one, and otherwise by value."""
    if isinstance(spec.entry_point, str):
        place, _, name = spec.entry_point.rpartition(":")
        if place.endswith(".py"):
            spec = dataclasses.replace(spec, entry_point=f"{load_module(place).__file__}:{name}")
    packed: bytes | str
    try:
        if isinstance(spec.entry_point, str) and not spec.kwargs:
            packed = pickle.dumps(spec)
        else:
            import cloudpickle

            packed = cloudpickle.dumps(spec)
    except Exception as error:  # the worker may still know it from a plug-in
        packed = f"{type(error).__name__}: {error}"
    files = [path for module, path in loaded_files().items() if isinstance(packed, bytes) and module.encode() in packed]
    return pickle.dumps(functools.partial(_prepare, spec.id, packed, [*map(Path, files)]))


def _prepare(name: str, packed: bytes | str, files: list[Path]) -> Callable[[], _Hosted]:
    """Imports an environment, in the worker."""
    if name in REGISTERED_BY_IMPORTS:
        spec = registry[name]
    elif isinstance(packed, str):
        raise RegistrationError(
            f"the environment '{name}' cannot be sent to a worker process ({packed}); "
            "name it as module:Class or file.py:Class, or run it with no workers"
        )
    else:
        for file in files:
            load_module(str(file))
        spec = pickle.loads(packed)
    return functools.partial(_Hosted, dataclasses.replace(spec, entry_point=spec.load()))
