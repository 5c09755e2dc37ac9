"""An outside program, which knows only OpenAI's protocol, in the sandbox."""

import sys

import pytest
from scripted import Scripted, play

AGENT = """
import json, os, subprocess, sys, time, urllib.error, urllib.request

messages = [{"role": "user", "content": open(os.environ["SKYRL_FILES"] + "/prompt.txt").read()}]
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
while True:
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    body = json.dumps({"messages": messages}).encode()
    try:
        answer = urllib.request.urlopen(urllib.request.Request(url, body, headers))
    except urllib.error.HTTPError:
        time.sleep(1000)  # as a client that retries for ever
    messages.append(json.load(answer)["choices"][0]["message"])
    if messages[-1]["content"].startswith("exit "):
        print("giving up")
        sys.exit(int(messages[-1]["content"][5:]))
    messages.append({"role": "user", "content": subprocess.getoutput(messages[-1]["content"])})
"""


@pytest.fixture
def task(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    return {
        "agent": {"name": "program", "command": 'python "$SKYRL_FILES/agent.py"', "files": str(tmp_path / "agent.py")},
        "task": {"answer_file": "out"},
        "sandbox": {"environments": sys.prefix},
    }


async def test_its_turns_are_recorded_and_its_work_is_graded(task, tmp_path):
    sampler = Scripted(f"ls {tmp_path}/agent.py", "echo 42 > out", "exit 0")
    result = await play(task, sampler=sampler)
    trajectory = result.trajectory
    assert result.outcome == "solved", trajectory.failure
    assert [trajectory.context_ids(turn) for turn in range(3)] == sampler.seen
    assert trajectory.messages[0]["content"] == "What is 6 times 7?\n\nWrite your answer to the file out."
    assert "No such file" in trajectory.messages[2]["content"]


async def test_a_limit_ends_the_program_and_its_work_is_still_graded(task):
    result = await play({**task, "generator": {"max_turns": 2}}, "echo 42 > out")
    assert (result.reward, result.trajectory.ended_by, result.trajectory.masked) == (1, "max_turns", True)


async def test_a_program_that_crashes_is_a_failure_with_its_last_words(task):
    assert (await play(task, "exit 3")).trajectory.failure.message == "the program ended with exit code 3: giving up"
    task["agent"]["command"] = "no-such-agent"
    assert "no-such-agent: command not found" in (await play(task)).trajectory.failure.message


@pytest.mark.parametrize("codes, outcome", [([3], "solved"), ("all", "solved"), ([4], "failed")])
async def test_an_exit_that_is_the_models_doing_can_be_graded(task, codes, outcome):
    task["agent"]["graded_exit_codes"] = codes
    result = await play(task, "echo 42 > out", "exit 3")
    assert (result.outcome, result.trajectory.masked) == (outcome, False)
    task["agent"]["command"] = "exit 3"  # before the model had a say
    assert (await play(task)).outcome == "failed"


HOG = "python -c \"import time; held = b'x' * 300_000_000; time.sleep(1000)\""


async def test_passing_the_sandboxs_memory_is_a_cut_unless_the_model_had_no_say(task):
    task["sandbox"]["memory_mb"] = 200
    result = await play(task, HOG)
    assert (result.outcome, result.reward, result.trajectory.ended_by) == ("cut", 0, "sandbox_limit")
    task["agent"]["command"] = HOG
    assert "passed sandbox.memory_mb before" in (await play(task)).trajectory.failure.message
