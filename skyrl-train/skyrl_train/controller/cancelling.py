"""Ending work that may be slow to end."""

import asyncio
from collections.abc import Awaitable, Collection
from typing import Any

GRACE_SECONDS = 3.0  # for environments to close


async def stop(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancels the tasks, and then their clean-up if that takes long. One that ignores both is left behind."""
    for seconds in (GRACE_SECONDS, GRACE_SECONDS / 10):
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running, timeout=seconds)


async def promptly_cancelled[Result](work: Awaitable[Result]) -> Result:
    """A cancellation takes effect within seconds, whatever the work is stuck in."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await stop([task])
        raise


async def uncancelled(work: Awaitable[None]) -> None:
    """A cancellation takes effect once the work is done."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise
