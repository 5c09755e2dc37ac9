"""The quickstart's task behind a long-tailed delay, on a clock that can be stopped."""

import asyncio
import random
import time
from statistics import fmean

from skyrl_gym.envs.smallest_number import SmallestNumberEnv


class Clock:
    """While it is stopped no training episode begins or gets nearer its end, so an evaluation gives a run nothing."""

    def __init__(self, seed=0, median=0.0):
        self.median, self.random = median, random.Random(seed)
        self.running = asyncio.Event()
        self.running.set()
        self._lost, self._stopped_at = time.perf_counter(), None

    def now(self):
        return (self._stopped_at or time.perf_counter()) - self._lost

    def __enter__(self):
        self._stopped_at = time.perf_counter()
        self.running.clear()

    def __exit__(self, *exception):
        self._lost, self._stopped_at = self._lost + time.perf_counter() - self._stopped_at, None
        self.running.set()

    async def delay(self):
        end = self.now() + self.median * self.random.lognormvariate(0, 1)
        while (left := end - self.now()) > 0:
            await asyncio.sleep(left)
            await self.running.wait()


def median_for(wait, episodes):
    """The median delay at which the slowest of so many episodes takes `wait` seconds on average."""
    draws = random.Random(0)
    return wait / fmean(max(draws.lognormvariate(0, 1) for _ in range(episodes)) for _ in range(5000))


class Delayed(SmallestNumberEnv):
    never_blocks = True
    clock = None

    async def init(self, prompt):
        await self.clock.running.wait()
        return super().init(prompt)

    async def step(self, action):
        await self.clock.delay()
        return super().step(action)
