"""Folders as each format version wrote them. They are never made again: a new version adds a folder of its own."""

import json
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from skyrl_agent import load_result
from skyrl_agent.cli import app
from skyrl_agent.plan import Plan

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=["v1"], autouse=True)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "stored"))


def command(*words):
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def test_an_evaluation_plays_only_the_episode_that_had_failed(serve):
    asked, before = [], json.loads(Path("run/summary.json").read_text())

    def respond(path, headers, body):
        if body is None:
            return 404, "", {}
        asked.extend(re.findall(r"say \d", json.dumps(body)))
        message = {"role": "assistant", "content": "<answer>2</answer>"}
        return 200, {"choices": [{"index": 0, "finish_reason": "stop", "message": message}]}, {}

    command("run", "tasks/run.yaml", f"backend.url=http://{serve(respond)}/v1", "--output-dir=run")
    assert asked == ["say 2"]
    expected = before | {"solved": 2, "failed": 0, "avg_reward": 0.5, "failures": {}}
    assert json.loads(Path("run/summary.json").read_text()).items() >= expected.items()


@pytest.mark.parametrize(("overrides", "changed"), [([], []), (["task.instruction=two digits"], ["task"])])
def test_training_goes_on_and_knows_what_its_task_was(caplog, overrides, changed):
    before = Path("train/metrics.jsonl").read_text()
    said = command("train", "tasks/train.yaml", "trainer.max_training_steps=2", *overrides, "--output-dir=train")
    assert "Trained to step 2" in said and Path("train/metrics.jsonl").read_text().startswith(before)
    assert re.findall("goes on with another (.*) than", caplog.text) == changed


def test_a_checks_rows_can_be_read_and_its_folder_checked_again(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "check-v1", tmp_path / "check"))
    [row] = Plan(Path("tasks/task.yaml"), ["data.val_data=checked/val_data.jsonl"]).rows("val_data")
    assert (row.prompt[0]["content"], row.extras["answer"]) == ("What is 6 times 7?", "42")
    before = json.loads(Path("checked/check.json").read_text())
    assert CliRunner().invoke(app, ["check", "tasks/task.yaml", "--output-dir=checked"]).exit_code == 1
    assert json.loads(Path("checked/check.json").read_text()).items() >= before.items()


def test_a_chat_apis_episode_has_its_reward_on_the_trajectory():
    results = [load_result(path) for path in sorted(Path("run/episodes").glob("*.json"))]
    assert 1 in [result.reward for result in results]
    assert [result.trajectory.reward for result in results] == [result.reward for result in results]
