"""Plays an episode in text alone, through blocking calls, for people, audits and Gymnasium."""

import asyncio
import functools
import threading
from collections.abc import Coroutine, Mapping
from typing import Any, Self

from skyrl_gym.data.row import Row
from skyrl_gym.envs.registration import EnvSpec
from skyrl_gym.error import Error
from skyrl_gym.isolation.stacks import describe
from skyrl_gym.rollout.env_session import EnvSession, Step
from skyrl_gym.rollout.transcript import with_tools_described

_MOST_TURNS = 100  # for a row that gives no max_turns


class TextEpisode:
    """One episode on a row, which the caller steps with replies in text.

    Whatever goes wrong in the environment is raised as an `Error` that names the row.
    """

    def __init__(self, spec: EnvSpec, row: Row, env_config: Mapping[str, Any], timeout: float = 300.0) -> None:
        self._session, self._origin, self._closed = EnvSession(spec, timeout), row.origin, False
        try:
            messages, tools = self._wait(self._session.start(row.prompt, row.extras, env_config))
        except BaseException:
            self.close()
            raise
        self.given, self.tools = messages, tools  # as the environment gave them
        self.prompt = with_tools_described(messages, tools)
        self.env, self.turns = self._session.env, 0
        self._max_turns = int(float(row.extras.get("max_turns") or _MOST_TURNS))

    @property
    def out_of_turns(self) -> bool:
        return self.turns >= self._max_turns

    def step(self, action: str) -> Step:
        self.turns += 1
        return self._wait(self._session.step(action))

    def optional(self, method: str) -> Any:
        return self._wait(self._session.optional(method))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._wait(self._session.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait[Result](self, call: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(call, _loop())
        try:
            return future.result()
        except Exception as error:
            raise Error(f"{self._origin}: {describe(error)}") from error
        finally:
            future.cancel()  # after Ctrl-C


def message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """Returns the event loop that text episodes run on.

    It has a thread of its own, so that the caller may be inside another loop, as in a notebook.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="skyrl-gym episodes", daemon=True).start()
    return loop
