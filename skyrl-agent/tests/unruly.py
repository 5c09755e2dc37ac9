"""A tool, a task and an agent for the tests of worker processes."""

import ctypes
import os
import re
import time
from pathlib import Path

from skyrl_agent import Agent, Task
from skyrl_agent.tasks.base import Grade
from skyrl_gym.tools import parse_tool_calls, run_tool_call
from skyrl_gym.tools.core import ToolGroup, tool


def misbehave(fault):
    if fault == "backtrack":
        re.match(r"(\w+\s?)+$", "1" * 60 + "!")
    if fault == "crash":
        ctypes.string_at(0)
    time.sleep({"hang": 3600, "nap": 0.3}.get(fault, 0))


class Tally(ToolGroup):
    def __init__(self, name: str, noisy: bool = False):
        super().__init__(name)
        self.calls, self.noisy = 0, noisy

    @tool
    def act(self, fault: str) -> str:
        """Counts its calls."""
        self.calls += 1
        misbehave(fault)
        return "word " * 10**6 if fault == "flood" else f"call {self.calls}" + f" in {os.getpid()}" * self.noisy


class Fickle(Task):
    notes: str | None = None

    def open(self, runtime, row):
        runtime.new_folder()
        if self.notes:
            Path(self.notes).write_text(Path(self.notes).read_text() + "opened\n")

    def grade(self, runtime, row, submission):
        misbehave(submission)
        return Grade(1.0, True, {"pid": os.getpid()})


class Own(Agent):
    async def run(self, episode, assignment, runtime):
        reply = await episode.ask(episode.start(assignment.messages))
        [call] = parse_tool_calls(reply.text, assignment.tools[0].get_tool_schemas())
        return await runtime.call(run_tool_call, assignment.tools, call)
