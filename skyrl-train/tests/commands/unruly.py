"""Environments that misbehave, in a file that a worker process imports quickly."""

import asyncio
import ctypes
import os
import re
import signal
import sys
import time

from skyrl_gym.envs.base_text_env import BaseTextEnv

LEAKED = []


def misbehave(fault):
    if fault == "hang":
        time.sleep(3600)
    while fault == "spin":
        pass
    if fault == "backtrack":
        re.match(r"(\w+\s?)+$", "1" * 60 + "!")
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "exit":
        sys.exit(0)
    if fault == "leak":
        LEAKED.append(b"x" * 250_000_000)


class Unruly(BaseTextEnv):
    """In its second turn it does what the row's `fault` says, in a blocking step or an async one."""

    def __init__(self, env_config, extras):
        super().__init__()
        self.fault, self.step = extras["fault"], self.async_step if extras["async"] else self.blocking_step

    def blocking_step(self, action):
        self.turns += 1
        misbehave(self.fault if self.turns == 2 else None)
        observations = [{"role": "user", "content": "again"}]
        return {"observations": observations, "reward": action.count("a"), "done": self.turns == 2}

    async def async_step(self, action):
        await asyncio.sleep(0.01)
        return self.blocking_step(action)


class Fragile(BaseTextEnv):
    """Three turns, whose rewards depend on all the replies so far. With `once`, its process is killed in one."""

    def __init__(self, env_config, extras):
        super().__init__()
        self.once, self.total = env_config.get("once"), 0

    def step(self, action):
        self.turns, self.total = self.turns + 1, self.total + sum(map(ord, action))
        if self.once and self.turns == 2 and not os.path.exists(self.once):
            open(self.once, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        observations = [{"role": "user", "content": str(self.total % 10)}]
        return {"observations": observations, "reward": self.total % 97 / 97, "done": self.turns == 3}

    def get_metrics(self):
        return {"pid": os.getpid()}
