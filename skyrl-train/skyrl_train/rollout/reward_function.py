"""Calls one reward function as TRL's `GRPOTrainer` does, in a worker process or in this one.

Either way a blocking function runs on the main thread and sees no event loop, as it would in a plain script.
"""

import asyncio
import contextlib
import functools
import inspect
import math
import pickle
import reprlib
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from skyrl_gym.envs import load_module, resolve
from skyrl_gym.isolation import Remote, Workers, contained
from skyrl_gym.rollout import EnvThread
from skyrl_train import calling_thread
from skyrl_train.error import ConfigError, Error

_OURS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class TrainerState:
    """How far the run is, under the names of transformers' class."""

    global_step: int  # steps that are done
    max_steps: int


class Scores(NamedTuple):
    values: list[float | None]
    logged: list[tuple[str, float]]  # by `log_metric`
    extras: dict[str, list[Any]]  # by `log_extra`


@dataclass(frozen=True)
class RewardFunction:
    name: str
    function: Callable[..., Any]
    weight: float
    reference: str | None  # by which a worker can import it; None for an object of the caller's

    @property
    def runs_here(self) -> bool:
        return self.reference is None or Workers.current() is None

    def check(self, columns: Collection[str]) -> None:
        """Refuses a function that needs an argument which no batch would give it."""
        for one in inspect.signature(self.function).parameters.values():
            needed = one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            if needed and one.name not in (*_OURS, *columns):
                raise ConfigError(
                    f"the reward function {self.name} takes '{one.name}', which is not a column of the rows. "
                    f"It is called on a batch, and may take {', '.join([*_OURS, *sorted(columns)])}"
                )

    async def __call__(self, arguments: Mapping[str, Any], timeout: float) -> Scores:
        if self.reference is None or (workers := Workers.current()) is None:
            return await _scores(self.function, arguments, functools.partial(_call_here, seconds=timeout))
        place, _, name = self.reference.rpartition(":")
        place = str(load_module(place).__file__) if place.endswith(".py") else place
        remote = Remote(workers, pickle.dumps(functools.partial(_prepare, f"{place}:{name}")))
        try:
            return await remote.call(self.name, timeout, "score", arguments, timeout)
        finally:
            remote.close_later()


class _Hosted:
    """The worker's side."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    async def score(self, arguments: Mapping[str, Any], timeout: float) -> Scores:
        complaint = f"it did not return within {timeout:g} s"
        return await contained(timeout, complaint, _scores(self._function, arguments, _call_on_the_loop))

    async def close(self) -> None:
        """Does nothing, since it holds nothing."""


def _prepare(reference: str) -> Callable[[], _Hosted]:
    return functools.partial(_Hosted, resolve(reference).load())


async def _scores(
    function: Callable[..., Any], arguments: Mapping[str, Any], call: Callable[[Callable[[], Any]], Awaitable[Any]]
) -> Scores:
    """Has `call` call the function with the arguments that it takes, and checks what it returns."""
    scores, count = Scores([], [], {}), len(arguments["prompts"])
    offered = {
        **arguments,
        "log_metric": lambda name, value: scores.logged.append((str(name), float(value))),
        "log_extra": lambda column, values: scores.extras.setdefault(str(column), []).extend(values),
    }
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    taken = {name: value for name, value in offered.items() if takes_all or name in parameters}
    given, values = await call(functools.partial(function, **taken)), []
    with contextlib.suppress(TypeError, ValueError):
        values = [math.nan if value is None else float(value) for value in given]
    if len(values) != count or isinstance(given, str | Mapping):
        raise Error(f"it must return a number or None for each of {count} completions, not {reprlib.repr(given)}")
    return scores._replace(values=[None if math.isnan(value) else value for value in values])


async def _call_here(function: Callable[[], Any], seconds: float) -> Any:
    """Calls a function on the thread that started the run, or if that takes no calls, on a new one."""
    if (caller := calling_thread.current.get()) is None:
        thread = EnvThread(seconds)
        try:
            return await thread.call("it", function)
        finally:
            thread.stop()
    if inspect.isawaitable(result := await caller.call(function, seconds)):
        return await contained(seconds, f"it did not return within {seconds:g} s", result)
    return result


async def _call_on_the_loop(function: Callable[[], Any]) -> Any:
    """Calls a function in a worker, whose loop has the main thread. The loop is hidden, so that `asyncio.run` works."""
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        result = function()
    finally:
        asyncio._set_running_loop(loop)
    return await result if inspect.isawaitable(result) else result
