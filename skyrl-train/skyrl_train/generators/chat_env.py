"""The environment of a run that reward functions score, and plain functions as any environment's tools."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput, ConversationType
from skyrl_gym.tools import parse_tool_calls, result_message, run_tool_call
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool
from skyrl_train.error import ConfigError

TOOL_TURNS = 9  # on top of the environment's own, unless generator.max_turns or the row sets another limit


class Chat(BaseTextEnv):
    """Ends at the model's first reply, and pays nothing."""

    never_blocks = True

    def __init__(self, env_config: Mapping[str, Any] | None = None, extras: Mapping[str, Any] | None = None) -> None:
        super().__init__()

    def step(self, action: str) -> BaseTextEnvStepOutput:
        return {"observations": [], "reward": 0.0, "done": True, "metadata": {}}


def with_tools(base: Any, functions: Sequence[Callable[..., Any]]) -> type:
    """A subclass of an environment that answers calls to these functions itself, and hands on every other reply."""
    if not isinstance(base, type):
        raise ConfigError(f"tools= needs an environment that is a class, and {base!r} is not one")
    group = _tool_group(functions)
    schemas, names = group.get_tool_schemas(), group.get_tool_names()

    def offering_tools(first: Any) -> tuple[ConversationType, dict[str, Any]]:
        return first[0], {**first[1], "tools": [*(first[1].get("tools") or ()), *schemas]}

    async def offering_tools_later(first: Any) -> tuple[ConversationType, dict[str, Any]]:
        return offering_tools(await first)

    class WithTools(base):
        tool_functions = tuple(functions)  # where a resumed run looks for changes to their code

        def __init__(self, env_config: Mapping[str, Any], extras: Mapping[str, Any], **registered: Any) -> None:
            super().__init__(env_config=env_config, extras=extras, **registered)
            turns = int(extras["max_turns"])
            self.__turns_left = turns + TOOL_TURNS * (turns == getattr(base, "default_max_turns", 1))

        def init(self, prompt: ConversationType) -> Any:
            first = super().init(prompt)
            return offering_tools_later(first) if inspect.isawaitable(first) else offering_tools(first)

        def step(self, action: str) -> Any:
            self.__turns_left -= 1
            calls = parse_tool_calls(action, schemas) if self.__turns_left > 0 else []
            own = getattr(self, "tool_to_toolgroup", {})
            if not calls or any(call.name in own and call.name not in names for call in calls):
                return super().step(action)
            results = [result_message(call, run_tool_call([group], call)) for call in calls]
            return {"observations": results, "reward": 0.0, "done": False, "metadata": {}}

    WithTools.__name__ = WithTools.__qualname__ = base.__name__
    return WithTools


def _tool_group(functions: Sequence[Callable[..., Any]]) -> ToolGroup:
    members: dict[str, Any] = {}
    for function in functions:
        if not inspect.isroutine(function) or not function.__name__.isidentifier():
            raise ConfigError(f"a tool must be a function with a name, and {function!r} is not one")
        name = function.__name__
        if name in members or name == "name" or hasattr(ToolGroup, name) and name not in ("close", "shared"):
            raise ConfigError(f"the name '{name}' is taken; give that tool another")
        members[name] = staticmethod(tool(_answering(function)))
    return type("Functions", (ToolGroup,), members)("functions")


def _answering(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as a tool. What it raises is its answer, as in TRL, since the model's arguments may be the cause."""

    @functools.wraps(function)
    def answer(**arguments: Any) -> Any:
        try:
            result = function(**arguments)
            return asyncio.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:
            return ToolFailure(f"Error: {type(error).__name__}: {error}")

    return answer
