"""Environments that do what their row says, in a file that a worker process can import."""

import asyncio
import ctypes
import os
import random
import re
import subprocess
import sys
import threading
import time

from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.tools.core import ToolGroup, tool

LOCK, LEAKED = threading.Lock(), []


def hang():
    time.sleep(3600)


def spin():
    while True:
        pass


def spin_stubbornly():
    while True:
        try:  # noqa: SIM105
            spin()
        except BaseException:
            pass


def backtrack():
    re.match(r"(\w+\s?)+$", "1" * 60 + "!")


def crash():
    ctypes.string_at(0)


def leave():
    sys.exit(0)


def leave_at_once():
    os._exit(0)


def leave_from_c():
    ctypes.CDLL(None)._exit(3)


def leak():
    LEAKED.append(b"x" * 300_000_000)


def leak_a_little():
    LEAKED.append(b"x" * 40_000_000)


def hang_with_the_lock():
    with LOCK:
        hang()


def take_the_lock():
    time.sleep(0.2)
    with LOCK:
        pass


def hang_in_a_child():
    child = subprocess.Popen(["sleep", "3600"])
    with open(os.environ["PID_FILE"], "w") as file:
        print(os.getpid(), child.pid, file=file)
    backtrack()


def nap():
    time.sleep(0.3)


class Counter(ToolGroup):
    @tool
    def add(self, total, more):
        return total + more


class Blocking(BaseTextEnv):
    """Two turns. It sums the replies' lengths, so a reward shows whether it has had each of them exactly once."""

    def __init__(self, env_config, extras):
        super().__init__()
        self.act, self.random, self.total = extras.get("act"), extras.get("random"), 0
        self.init_tool_groups([Counter("counter")])

    def step(self, action):
        self.turns += 1
        self.total = self._execute_tool("counter", "add", [self.total, len(action)])
        if self.turns == 2 and self.act:
            globals()[self.act]()
        self.shown = str(random.random()) if self.turns == 1 and self.random else getattr(self, "shown", "")
        observations = [{"role": "user", "content": self.shown}]
        return {"observations": observations, "reward": self.total * (self.turns == 2), "done": self.turns == 2}

    def get_metrics(self):
        return {"pid": os.getpid(), "torch": "torch" in sys.modules, "lock": LOCK}


class Async(Blocking):
    async def step(self, action):
        if self.turns and self.act == "nap":
            await asyncio.sleep(0.3)
            self.act = None
        return super().step(action)
