"""Defines tools and the named groups that hold them."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self

from skyrl_gym.tools.counts import count_call
from skyrl_gym.tools.ownership import current_owner

__all__ = ["ToolFailure", "ToolGroup", "tool"]


def tool[Method: Callable[..., Any]](method: Method) -> Method:
    """Marks a method of a `ToolGroup` as a tool."""
    method.is_tool = True  # type: ignore[attr-defined]
    return method


class ToolFailure(str):
    """A result that tells the model its call went wrong. It is plain text that counts in `tool_errors`."""


class _Owned:
    """Tells the episode under way of each new group that has something to close.

    A subclass may never call `__init__`, and a `__new__` in `ToolGroup` itself would hide its signature from `inspect`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        group = super().__new__(cls)
        if getattr(cls, "close", None) is not ToolGroup.close and (owner := current_owner.get()) is not None:
            owner.add(group)
        return group


class ToolGroup(_Owned):
    """A named set of tools: the methods marked `@tool`, inherited ones too."""

    shared: bool = False
    """Set it on a group that one episode makes and keeps for later ones. No episode then closes it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def close(self) -> Any:
        """Frees what the group holds. The episode that made the group calls it at its end. It may be async.

        It may be called more than once, and from another thread while a tool is running, which it should then end.
        """

    def get_name(self) -> str:
        return self.name

    def get_tool_names(self) -> list[str]:
        return [name for name in dir(type(self)) if getattr(getattr(type(self), name), "is_tool", False)]

    def get_tool(self, name: str) -> Callable[..., Any] | None:
        return getattr(self, name) if name in self.get_tool_names() else None

    def get_tool_to_group_mapping(self) -> dict[str, str]:
        return dict.fromkeys(self.get_tool_names(), self.name)

    def get_tool_schemas(self) -> list[dict[str, Any]]:
        """Each tool's JSON schema in OpenAI's form, from its signature and docstring."""
        from skyrl_gym.tools.schema import tool_schema  # pydantic is slow to import

        return [tool_schema(name, getattr(type(self), name)) for name in self.get_tool_names()]

    def execute_tool(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            method = self.get_tool(name)
            if method is None:
                raise ValueError(f"the tool group '{self.name}' has no tool '{name}'; it has {self.get_tool_names()}")
            result = method(*args, **kwargs)
        except Exception:
            count_call(failed=True)
            raise
        if inspect.iscoroutine(result):
            return _counted(result)
        count_call(failed=isinstance(result, ToolFailure))
        return result

    def call_as_model(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Checks arguments that a model wrote against the tool's signature, calls it, and gives the result as text."""
        from skyrl_gym.tools.schema import checked_arguments

        method = getattr(type(self), name)
        if inspect.iscoroutinefunction(method):
            raise TypeError(f"the tool '{name}' is async: await execute_tool from an async step")
        try:
            checked = checked_arguments(method, arguments)
        except ValueError as error:
            count_call(failed=True)
            return ToolFailure(f"Error: {error}")
        result = self.execute_tool(name, **checked)
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


async def _counted(pending: Awaitable[Any]) -> Any:
    failed = True
    try:
        result = await pending
        failed = isinstance(result, ToolFailure)
        return result
    finally:
        count_call(failed)
