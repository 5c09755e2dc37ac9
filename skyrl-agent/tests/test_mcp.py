"""A real MCP server as an episode's tools, and the closing of tool groups."""

import asyncio
import json
import sys
from pathlib import Path

import psutil
import pytest
from scripted import ROW, Scripted, call, observations, play, tokenizer

from skyrl_agent import Assignment, AutoAgentRunner, Task
from skyrl_agent.config.reading import load_task
from skyrl_gym.tools.core import ToolGroup

SERVER = """
import os, subprocess, sys, time
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums", log_level="CRITICAL")
child = subprocess.Popen(["sleep", "1000"])
open("pids", "w").write(f"{os.getpid()} {child.pid}")


@server.tool()
def multiply(a: int, b: int) -> int:
    return a * b


@server.tool()
def hang() -> str:
    time.sleep(1000)


server.run()
"""


@pytest.fixture
def task(tmp_path):
    def written(timeout=120, **generator):
        (tmp_path / "server.py").write_text(SERVER)
        tool = {"name": "mcp", "command": sys.executable, "args": ["server.py"], "env": {"KEY": "a secret"}}
        file = {"tools": [tool | {"timeout": timeout, "start_timeout": 500}], "generator": generator}
        (tmp_path / "task.yaml").write_text(json.dumps(file))
        return tmp_path / "task.yaml"

    return written


def left_behind(folder):
    pids = map(int, (folder / "pids").read_text().split())
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("workers", [0, 1])
async def test_an_episode_calls_the_server_and_leaves_no_process(task, tmp_path, workers):
    replies = call("multiply", a="six", b=7), call("multiply", a=6, b=7), "<answer>42</answer>"
    result = await play(task(env_workers=workers), *replies)
    assert (result.outcome, observations(result)[1]) == ("solved", "42"), result.trajectory.failure
    assert result.trajectory.metrics["tool_errors"] == 1 and left_behind(tmp_path) == []


@pytest.mark.parametrize("workers", [0, 1])
async def test_an_episode_that_times_out_leaves_no_process(task, tmp_path, workers):
    result = await play(task(timeout=0.5, env_workers=workers), call("hang"))
    assert "did not answer within 0.5 s" in result.trajectory.failure.message and left_behind(tmp_path) == []


async def test_an_episode_that_is_cancelled_in_a_call_leaves_no_process(task, tmp_path):
    calling = asyncio.Event()
    playing = asyncio.create_task(play(task(), lambda _: calling.set() or call("hang")))
    await calling.wait()
    await asyncio.sleep(0.5)
    assert len(left_behind(tmp_path)) == 2
    playing.cancel()
    await asyncio.wait([playing])
    assert left_behind(tmp_path) == []


def test_a_servers_secrets_are_not_saved_with_a_run(task):
    assert "a secret" not in json.dumps(load_task(task()).for_comparison())


class Noting(ToolGroup):
    def close(self):
        with open(self.name, "a") as file:
            file.write("closed ")


class WithTools(Task):
    folder: Path

    def open(self, runtime, row):
        runtime.state["lasting"] = Noting(str(self.folder / "lasting"))

    def set_up(self, runtime, row):
        return Assignment(row.prompt, [runtime.state["lasting"], Noting(str(self.folder / "own"))])

    def grade(self, runtime, row, submission):
        return 1


async def test_an_episodes_groups_are_closed_and_those_that_outlast_it_are_not(tmp_path):
    file = {
        "task": {"name": f"{__file__}:WithTools", "folder": str(tmp_path)},
        "dispatcher": {"name": "pool", "runtimes": 1},
    }
    await AutoAgentRunner.from_task(file, Scripted("Done."), tokenizer()).run([ROW] * 2)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"own": "closed closed "}
