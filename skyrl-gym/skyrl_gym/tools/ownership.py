"""Which episode closes which tool group: the one that made it, unless others use it too."""

import asyncio
import contextlib
import inspect
import logging
import weakref
from collections.abc import Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

logger = logging.getLogger(__name__)

current_owner: ContextVar["OwnedGroups | None"] = ContextVar("current_owner", default=None)
_owners = weakref.WeakValueDictionary[int, "OwnedGroups"]()  # by the group's id, since a group may be unhashable


def close_tool_group(group: Any) -> Any:
    """Closes a group at the end of an episode, and returns something to await if its `close` is async.

    It leaves alone a group that is `shared`, and a `close` that means something else: a tool, or one with arguments.
    """
    close = getattr(group, "close", None)
    if getattr(group, "shared", False) is True or close is None or getattr(close, "is_tool", False):
        return None
    try:
        inspect.signature(close).bind()
    except TypeError:
        return None
    return close()


class OwnedGroups:
    """The tool groups that one episode has made, and so must close."""

    def __init__(self) -> None:
        self._groups: dict[int, Any] = {}

    @property
    def groups(self) -> list[Any]:
        """The newest first, since it may depend on an older one."""
        return [*self._groups.values()][::-1]

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Takes the groups that are made within the block."""
        outer = current_owner.get()
        current_owner.set(self)
        try:
            yield
        finally:
            current_owner.set(outer)

    def add(self, group: Any) -> None:
        self._groups[id(group)] = group
        _owners[id(group)] = self

    def release(self, group: Any) -> None:
        _owners.pop(id(group), None)
        self._groups.pop(id(group), None)

    def close(self) -> None:
        """Closes them all on this thread. A failure is logged, and does not keep the others open."""
        for group in self.groups:
            self.release(group)
            try:
                if inspect.isawaitable(closing := close_tool_group(group)):
                    with ThreadPoolExecutor(1) as pool:  # this thread may be running an event loop
                        pool.submit(asyncio.run, _awaited(closing)).result()
            except Exception as error:
                logger.warning("closing %s failed: %r", type(group).__name__, error)


def note_use(group: Any) -> None:
    """Notes that an environment was given this group. If another episode made it, it is shared, and stays open."""
    owner = _owners.get(id(group))
    if owner is not None and owner is not current_owner.get():
        owner.release(group)


async def _awaited(awaitable: Awaitable[Any]) -> None:
    await awaitable
