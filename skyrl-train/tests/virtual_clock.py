"""An event loop on which waiting takes no time."""

import asyncio
import selectors


class Deadlock(Exception):
    """Every task waits, and no timer is set."""


class _Skipping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise Deadlock
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(skipping := _Skipping())
        self.time = lambda: skipping.now


def run(work):
    loop = _Loop()
    try:
        return loop.run_until_complete(work)
    finally:
        if left := [task for task in asyncio.all_tasks(loop) if task.cancel()]:
            loop.run_until_complete(asyncio.wait(left))
        loop.close()
