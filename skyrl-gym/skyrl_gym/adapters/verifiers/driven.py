"""Turns an environment that calls the model itself into one that is stepped with the model's replies."""

import abc
import asyncio
import itertools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, ClassVar

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ConversationType
from skyrl_gym.envs.task_env import TaskEnv, finish
from skyrl_gym.error import ConfigError, Error
from skyrl_gym.settings import Settings

_loading = threading.Lock()
_loaded: dict[tuple[str, str], Any] = {}


class _AnySettings(Settings):
    """Accepts any settings. They are the verifiers environment's own, and it checks them."""

    model_config = {**Settings.model_config, "extra": "allow"}


class DrivenEnv(TaskEnv, abc.ABC):
    """The base class of adapters for environments that run their own episode loop.

    `play` runs as an asyncio task. Where it would call the model it awaits `ask`, which the next `step` answers.
    """

    module: ClassVar[ModuleType]
    settings_class = _AnySettings
    default_max_turns = 100

    def __init__(self, env_config: Mapping[str, Any] | None = None, extras: Mapping[str, Any] | None = None) -> None:
        super().__init__(env_config, extras)
        self.metrics: dict[str, Any] = {}
        self._asked: asyncio.Queue[Any] = asyncio.Queue()
        self._replies: asyncio.Queue[str] = asyncio.Queue()
        self._task: asyncio.Task[float] | None = None

    @classmethod
    def loaded(cls, settings: Mapping[str, Any], load: Callable[[], Any]) -> Any:
        """Calls `load` once for these settings, and caches the result.

        Loading can read a whole data set, so episodes share the result.
        """
        key = (cls.module.__name__, json.dumps(settings, sort_keys=True, default=repr))
        with _loading:
            if key not in _loaded:
                try:
                    _loaded[key] = load()
                except Error:
                    raise
                except Exception as error:
                    raise ConfigError(f"cannot load {key[0]} with {key[1]}: {type(error).__name__}: {error}") from error
            return _loaded[key]

    @abc.abstractmethod
    async def play(self, prompt: ConversationType) -> float:
        """Plays the episode and returns its reward."""

    async def ask(self, messages: Iterable[Any], tools: Iterable[Mapping[str, Any]]) -> str | None:
        """The model's reply to the new messages, or None once its turns are used up."""
        if self.turns >= self.max_turns:
            return None
        schemas = [{"type": "function", "function": dict(tool)} for tool in tools]
        self._asked.put_nowait(([plain_message(message) for message in messages], schemas))
        return await self._replies.get()

    async def init(self, prompt: ConversationType) -> tuple[ConversationType, dict[str, Any]]:  # type: ignore[override]
        self._task = asyncio.create_task(self.play(prompt))
        self._task.add_done_callback(lambda _: self._asked.put_nowait(None))
        if (asked := await self._asked.get()) is None:
            self._task.result()
            raise Error("the verifiers environment ended before it asked the model anything")
        return asked[0], {"tools": asked[1]}

    async def step(self, action: str) -> BaseTextEnvStepOutput:
        assert self._task is not None
        self.turns += 1
        self._replies.put_nowait(action)
        if (asked := await self._asked.get()) is None:
            reward = self._task.result()
            return finish(reward >= 1, reward)
        return {"observations": asked[0], "reward": 0.0, "done": False, "metadata": {"success": False}}

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    def get_metrics(self) -> dict[str, Any]:
        return {"turns": self.turns, **self.metrics}


def plain_message(message: Any) -> dict[str, Any]:
    written = message if isinstance(message, dict) else message.model_dump(mode="json", exclude_none=True)
    content = written.get("content") or ""
    if isinstance(content, list):
        if any(part.get("type") != "text" for part in content):
            raise Error("the verifiers environment shows the model something other than text")
        content = "".join(part["text"] for part in content)
    return {**written, "content": content}


def share[Item](items: Iterable[Item], split: str) -> Iterator[Item]:
    """Selects a split's items from data that has no splits of its own. Every tenth item is for validation."""
    return itertools.compress(items, itertools.cycle([split == "train"] * 9 + [split == "validation"]))
