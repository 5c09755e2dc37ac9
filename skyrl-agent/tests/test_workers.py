"""In worker processes, a tool's or a grader's fault fails its own episode and no other."""

import asyncio
import json
import os
from pathlib import Path

import pytest
import yaml
from scripted import Scripted, call, observations, play, tokenizer
from typer.testing import CliRunner

from skyrl_agent import AutoAgentRunner
from skyrl_agent.cli import app
from skyrl_gym.data import Row
from skyrl_gym.isolation import Workers

pytestmark = pytest.mark.timeout(120)

FILE = Path(__file__).with_name("unruly.py")
TASK = {"task": f"{FILE}:Fickle", "tools": [f"{FILE}:Tally"], "generator": {"tool_timeout": 1, "grade_timeout": 1}}


def reply(text):
    """The question is "<fault of the second call> <fault of the grader>"."""
    in_tool, in_grader = text.partition("<|im_start|>user\n")[2].partition("<")[0].split()
    return [call("act", fault="none"), call("act", fault=in_tool), in_grader][text.count("<|im_start|>assistant") - 1]


async def play_all(task, *questions):
    runner = AutoAgentRunner.from_task(task, Scripted(reply), tokenizer())
    rows = [Row([{"role": "user", "content": question}], None, {}, "the test") for question in questions]
    with Workers():
        return await asyncio.gather(*map(runner.play, rows))


async def test_only_the_guilty_episodes_fail():
    *guilty, other = await play_all(TASK, "backtrack no", "crash no", "no hang", "no crash", "nap nap")
    failures = [result.trajectory.failure for result in guilty]
    assert [failure.kind for failure in failures] == ["timeout", "environment", "timeout", "reward"]
    assert all("> misbehave (unruly.py, line" in failure.message for failure in failures)
    assert (other.outcome, observations(other)) == ("solved", ["call 1", "call 2"])


async def test_an_episode_whose_tools_do_not_repeat_starts_again():
    task = {**TASK, "tools": [{"name": f"{FILE}:Tally", "noisy": True}]}
    other, guilty = await play_all(task, "nap no", "crash no")
    first, second = (text.split() for text in observations(other))
    assert (guilty.outcome, other.outcome, first[1], second[1], first[3]) == ("failed", "solved", "1", "2", second[3])


async def test_the_pool_reuses_a_runtime_in_a_worker(tmp_path):
    (notes := tmp_path / "notes").touch()
    task = {**TASK, "task": {"name": f"{FILE}:Fickle", "notes": str(notes)}}
    results = await play_all({**task, "dispatcher": {"name": "pool", "runtimes": 1}}, "no no", "no no")
    assert [observations(result) for result in results] == [["call 1", "call 2"]] * 2
    assert notes.read_text() == "opened\n"


@pytest.mark.parametrize("asked", [False, True])
async def test_an_agent_of_ones_own_keeps_its_tools_unless_it_asks(asked):
    task = {**TASK, "agent": f"{FILE}:Own", "tools": [{"name": f"{FILE}:Tally", "noisy": True}]}
    with Workers():
        result = await play({**task, "generator": {"env_workers": 1} if asked else {}}, call("act", fault="no"))
    assert (result.submission == f"call 1 in {os.getpid()}") != asked
    assert result.trajectory.metrics["pid"] != os.getpid()


async def test_a_huge_result_cuts_the_episode_and_is_never_tokenized_whole(monkeypatch):
    sizes, encode = [], tokenizer().encode
    monkeypatch.setattr(tokenizer(), "encode", lambda text, **more: sizes.append(len(text)) or encode(text, **more))
    result = await play({**TASK, "generator": {"max_sequence_length": 8192}}, call("act", fault="flood"))
    assert result.trajectory.ended_by == "max_sequence_length" and sum(sizes) < 50_000


def test_the_command_uses_a_worker_unasked(serve, tmp_path, monkeypatch):
    def respond(path, headers, body):
        message = {"role": "assistant", "content": body and body["messages"][-1]["content"]}
        return 200, {"choices": [{"index": 0, "finish_reason": "stop", "message": message}]}, {}

    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("question\ncrash\nfine\n")
    task = {"task": TASK["task"], "data": {"val_data": "rows.csv"}, "generator": {"model": "m"}}
    Path("task.yaml").write_text(
        yaml.safe_dump({**task, "backend": {"name": "openai", "url": f"http://{serve(respond)}"}})
    )
    done = CliRunner().invoke(app, ["run", "task.yaml", "--output-dir", "out"], catch_exceptions=False)
    assert "1 solved, 0 wrong, 0 cut, 1 failed" in done.output and "SIGSEGV" in done.output
    assert "rows.csv, line 2" in done.output
    assert json.loads(Path("out/summary.json").read_text())["failed"] == 1
