"""Waiting with a deadline for code that may ignore being cancelled."""

import asyncio
from collections.abc import Awaitable

from skyrl_gym.error import Error
from skyrl_gym.isolation import DeadlineError, contained

WIND_UP_SECONDS = 5.0


async def within[Result](seconds: float, what: str, work: Awaitable[Result]) -> Result:
    """Awaits a user's code for at most `seconds`, and raises `DeadlineError` after that.

    Nothing that the code raises or leaves running ends the process.
    """
    return await contained(seconds, f"{what} took more than {seconds:g} s", work)


async def reply_within[Result](seconds: float, work: Awaitable[Result]) -> Result:
    """The same for the model, which is never interrupted: its engine serves the other episodes too.

    Late work is cancelled, and left behind if it will not end.
    """
    # Eagerly, or in a burst the first request would reach the model only after the last had been read.
    task = asyncio.Task(_contained(work), loop=asyncio.get_running_loop(), eager_start=True)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())  # so that asyncio logs nothing
    try:
        await asyncio.wait([task], timeout=seconds)
    finally:
        if late := task.cancel():
            await asyncio.wait([task], timeout=WIND_UP_SECONDS)
    if late:
        raise DeadlineError(f"the model took more than {seconds:g} s")
    if task.cancelled():
        raise Error("the model cancelled itself")
    return task.result()


async def to_the_end(work: Awaitable[None]) -> None:
    """Awaits `work` to its end even if the caller is cancelled. The cancellation takes effect afterwards."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.shield(task)
        raise


async def _contained[Result](work: Awaitable[Result]) -> Result:
    try:
        return await work
    except SystemExit as error:  # it would end the event loop, and every other episode
        raise RuntimeError(f"it raised {error!r}") from error
