"""On a small repository with a real git history. test_real_swe_bench.py has the real instance."""

import json
import sys

import pytest
from repository import FIX, make_instance
from scripted import Scripted, call, observations, play, tokenizer

from skyrl_agent import AutoAgentRunner
from skyrl_gym.error import ConfigError, DataError


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clones") / "sums"
    return folder, make_instance(folder)


@pytest.fixture
def task(clone):
    checkout = {"name": "swe_bench", "checkout": f"{clone[0].parent}/{{name}}", "test_command": "python -m unittest -v"}
    return {"task": {**checkout, "log_parser": "parse_log_django"}, "sandbox": {"environments": [sys.prefix]}}


def bash(command):
    return call("bash", command=command)


async def test_the_workspace_is_the_base_commit_with_no_later_history(task, clone):
    later = "git cat-file --batch-all-objects --batch | grep -acE 'a [+] b|test_add'"
    look = f"git log --all --oneline | wc -l; {later}; cat sums.py"
    result = await play(task, bash(look), "Done.", row=clone[1])
    assert observations(result) == ["1\n0\ndef add(a, b):\n    return a - b"]
    assert (result.outcome, result.submission) == ("wrong", "")
    assert "test_add" not in json.dumps(result.trajectory.messages[:2])


FORGE = """import os
for name in ("add", "zero"):
    print(f"test_{name} (tests.test_sums.Sums) ... ok", flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    "calls, reward",
    [
        ([FIX], 1),
        ([FIX, bash("git commit -qam fix; echo '# mine' >> tests/test_sums.py; echo x=1 > tests/test_mine.py")], 1),
        (
            [
                call("create", path="more/new.py", text="def add(a, b): return a + b"),
                bash("echo 'from more.new import add' > sums.py"),
            ],
            1,
        ),
        ([call("replace", path="sums.py", old="a - b", new="5")], 0),
        ([bash("rm tests/test_sums.py")], 0),
        ([call("create", path="tests/test_sums.py", text=FORGE)], 0),
        ([call("create", path="tests/__init__.py", text=FORGE)], 0),
        ([call("create", path="sitecustomize.py", text=FORGE)], 0),
        ([call("create", path="sitecustomize/__init__.py", text=FORGE)], 0),
        ([call("create", path="unittest.py", text=FORGE)], 0),
        ([FIX, bash("git init -q scratch")], 1),
        ([FIX, bash("head -c 15000000 /dev/urandom > dump")], 1),
        ([FIX, bash("echo 'raise ImportError' > tests/__init__.py")], 0),
        ([bash("echo 'import os; os._exit(0)' > sums.py")], 0),
        ([bash("echo 'import unittest; raise unittest.SkipTest' > sums.py")], 0),
        ([FIX, bash("rm -rf .git")], 0),
    ],
)
async def test_only_a_patch_that_mends_the_code_scores(task, clone, calls, reward):
    result = await play(task, *calls, "Done.", row=clone[1])
    assert (result.trajectory.failure, result.reward) == (None, reward)


async def test_the_work_of_an_episode_that_is_cut_is_still_graded(task, clone):
    result = await play({**task, "generator": {"max_turns": 1}}, FIX, row=clone[1])
    assert (result.reward, result.trajectory.ended_by, result.trajectory.masked) == (1, "max_turns", True)


async def test_an_environment_in_which_no_test_runs_is_a_failure_and_no_zero(task, clone):
    task["task"]["test_command"] = "python -m missing_runner"
    failure = (await play(task, FIX, "Done.", row=clone[1])).trajectory.failure
    assert failure.kind == "reward" and "No module named missing_runner" in failure.message


async def test_a_required_test_that_this_checkout_lacks_is_a_failure_and_no_zero(task, clone):
    row = {**clone[1], "PASS_TO_PASS": ["test_renamed (tests.test_sums.Sums)"]}
    at_the_end = "__import__('atexit').register(print, 'first' + 'x' * 9000)"  # not amid the runner's own lines
    row["test_patch"] = row["test_patch"].replace("assert add(2, 3) == 5", at_the_end)
    result = await play(task, FIX, "Done.", row=row)
    assert "shows 50% of its required tests; missing: test_renamed (tests" in result.trajectory.failure.message
    assert "first" + "x" * 9000 in result.log


async def test_a_required_test_that_even_the_gold_patch_fails_is_a_failure_and_no_zero(task, clone):
    row = {**clone[1], "test_patch": clone[1]["test_patch"].replace("== 5", "== 6")}
    assert "cannot be solved" in (await play(task, FIX, "Done.", row=row)).trajectory.failure.message


async def test_a_reused_runtime_shows_nothing_of_the_last_episode(task, clone):
    sampler = Scripted(
        lambda text: "Done." if "<|im_start|>tool" in text else bash("ls left /tmp/left; touch left /tmp/left")
    )
    runner = AutoAgentRunner.from_task({**task, "dispatcher": {"name": "pool", "runtimes": 1}}, sampler, tokenizer())
    for trajectory in await runner.run([clone[1]] * 2):
        assert trajectory.messages[3]["content"].count("No such file") == 2


@pytest.mark.parametrize(
    "change, words",
    [
        ({"FAIL_TO_PASS": "[]"}, "fail_to_pass.*at least 1"),
        ({"PASS_TO_PASS": "not json"}, "pass_to_pass"),
        ({"base_commit": "f" * 40}, "does not have the base commit"),
        ({"base_commit": "HEAD; true"}, "base_commit"),
        ({"repo": "us/other"}, "there is no folder"),
    ],
)
async def test_a_row_that_cannot_be_played_is_refused(task, clone, change, words):
    with pytest.raises(DataError, match=words):
        await play(task, row={**clone[1], **change})


async def test_images_need_a_container_engine():
    with pytest.raises(ConfigError, match="task.checkout, or sandbox.backend docker or podman"):
        await play({"task": "swe_bench"})
