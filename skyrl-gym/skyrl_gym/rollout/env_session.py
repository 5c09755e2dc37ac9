"""Runs one environment from creation to closing, with a deadline on each call and a check of what it returns."""

import asyncio
import functools
import logging
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from skyrl_gym.copying import own_copy
from skyrl_gym.envs.base_text_env import BaseTextEnv, ConversationType
from skyrl_gym.envs.registration import EnvSpec, make
from skyrl_gym.error import Error
from skyrl_gym.isolation.containment import contained
from skyrl_gym.isolation.stacks import describe
from skyrl_gym.pictures import inline_pictures
from skyrl_gym.rollout.env_thread import EnvThread, NoThread
from skyrl_gym.tools.ownership import OwnedGroups, close_tool_group

logger = logging.getLogger(__name__)

_EMPTY_DEFAULTS = (BaseTextEnv.get_metrics, BaseTextEnv.close)


class RewardError(Error):
    """The reward is no finite number."""


@dataclass
class Step:
    observations: ConversationType
    reward: float
    done: bool
    success: bool
    replacement: str | None
    reward_parts: dict[str, float]


class EnvSession:
    def __init__(self, spec: EnvSpec, timeout: float) -> None:
        self.env: Any = None
        self._spec, self._timeout, self._maker = spec, timeout, spec.load()
        # Not getattr: a subclass may block where its base does not.
        never_blocks = getattr(self._maker, "__dict__", {}).get("never_blocks")
        self._owned = OwnedGroups()
        with self._owned.collecting():  # the thread keeps the context that it is made in
            self._thread = NoThread(timeout) if never_blocks else EnvThread(timeout)

    async def start(
        self, prompt: ConversationType, extras: Mapping[str, Any], env_config: Mapping[str, Any]
    ) -> tuple[ConversationType, list[dict[str, Any]] | None]:
        """Makes the environment and calls its `init`.

        Returns the first messages, and the schemas of any tools for the chat template.
        """
        extras = {**extras}
        if extras.get("max_turns") is None:
            extras["max_turns"] = getattr(self._maker, "default_max_turns", 1)

        def make_and_init() -> Any:
            self.env = make(self._spec, env_config=env_config, extras=extras)
            return self.env.init(own_copy(prompt))

        first = await self._call("init", make_and_init)
        if not isinstance(first, tuple | list) or len(first) != 2 or not _are_messages(first[0]):
            raise Error(f"{self._spec.id}.init must return (messages, info), each message a dict with a 'role'")
        # An environment written for public SkyRL may keep anything under this key.
        tools = first[1].get("tools") if isinstance(first[1], Mapping) else None
        are_schemas = isinstance(tools, list) and all(isinstance(one, dict) and "function" in one for one in tools)
        return own_copy(inline_pictures(list(first[0]))), tools if are_schemas else None

    async def step(self, action: str) -> Step:
        output = await self._call("step", lambda: self.env.step(action))
        if not isinstance(output, Mapping) or "reward" not in output or "done" not in output:
            raise Error(f"{self._spec.id}.step must return a dict with 'reward' and 'done'")
        reward, observations = output["reward"], output.get("observations") or ()
        if not hasattr(reward, "__float__") or not math.isfinite(reward):
            raise RewardError(f"the reward is {reward!r}, not a finite number")
        if not _are_messages(observations):
            raise Error(f"the observations of {self._spec.id}.step must be a list of dicts with 'role' and 'content'")
        success = (output.get("metadata") or {}).get("success")
        success = bool(reward > 0 if success is None else success)
        replacement = output.get("postprocessed_action")
        parts = _reward_parts(output.get("reward_parts") or {})
        observations = own_copy(inline_pictures(list(observations)))
        return Step(observations, float(reward), bool(output["done"]), success, replacement, parts)

    @property
    def has_tools(self) -> bool:
        return bool(getattr(self.env, "tool_groups", None))

    @property
    def has_epilogue(self) -> bool:
        """Whether any of the user's code is left to run after the last step."""
        return self.defines("get_metrics") or self.defines("close") or bool(self._owned.groups)

    def defines(self, method: str) -> bool:
        """Whether the environment has this method, other than as a default that does nothing."""
        found = getattr(self.env, method, None)
        return found is not None and getattr(found, "__func__", None) not in _EMPTY_DEFAULTS

    async def metrics(self) -> dict[str, Any]:
        return dict(await self.optional("get_metrics") or {})

    async def optional(self, method: str) -> Any:
        """Calls a method of the environment without arguments.

        Returns its result, or None if there is no such method.
        """
        if not self.defines(method):
            return None
        return await self._call(method, getattr(self.env, method))

    async def close(self) -> None:
        """Closes the environment and the tool groups that it made, and stops its thread.

        An environment that fails to close has still given its reward, so the error is logged and not raised.
        """
        was_stuck = self._thread.stuck
        try:
            await self._close_env()
            for group in self._owned.groups:
                await self._close_group(group)
        except BaseException:  # cancelled, so nothing more can be awaited
            if self._owned.groups:
                threading.Thread(target=self._owned.close, name="skyrl-gym closing", daemon=True).start()
            raise
        finally:
            if was_stuck or self._thread.stuck:  # once it wakes, it may finish making a group
                self._thread.submit(self._owned.close).cancel()
            self._thread.stop()

    async def _call(self, method: str, function: Callable[[], Any]) -> Any:
        with self._owned.collecting():
            return await self._thread.call(f"{self._spec.id}.{method}", function)

    async def _close_group(self, group: Any) -> None:
        # The episode's own thread is best, as for a SQLite connection, but it may be stuck in this very group.
        thread = EnvThread(self._timeout) if self._thread.stuck else self._thread
        name = type(group).__name__
        try:
            await thread.call(f"{name}.close", functools.partial(close_tool_group, group))
        except Exception as error:
            logger.warning("closing %s failed: %s", name, describe(error))
        finally:
            if thread is not self._thread:
                thread.stop()
        if thread is self._thread:
            self._owned.release(group)

    async def _close_env(self) -> None:
        def close_env() -> Any:
            return self.env.close() if hasattr(self.env, "close") else None

        try:
            if self._thread.stuck and not asyncio.iscoroutinefunction(getattr(self.env, "close", None)):
                self._thread.submit(close_env).cancel()
            elif self._thread.stuck:
                await contained(self._timeout, f"it did not return within {self._timeout:g} s", close_env())
            else:
                await self.optional("close")
        except Exception as error:
            logger.warning("closing %s failed: %s", self._spec.id, describe(error))


def _reward_parts(given: Any) -> dict[str, float]:
    """A step's named parts, without those that are None."""
    parts = {name: value for name, value in given.items() if value is not None} if isinstance(given, Mapping) else None
    if parts is None or not all(hasattr(value, "__float__") and math.isfinite(value) for value in parts.values()):
        raise RewardError(f"reward_parts is {given!r}, not a dict of finite numbers")
    return {str(name): float(value) for name, value in parts.items()}


def _are_messages(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(one, dict) and "role" in one for one in value)
