"""The docs' commands and code run."""

import ast
import importlib
import json
import tomllib
from importlib.metadata import requires
from pathlib import Path

import doc_blocks
import pytest
from doc_blocks import code
from packaging.requirements import Requirement
from scripted import ScriptedSampler, play, tokenizer, truth
from typer.testing import CliRunner

import skyrl_gym
from skyrl_gym.cli import app
from skyrl_gym.data import read_rows
from skyrl_gym.envs import EnvSpec

MAZE = """
import gymnasium

class Maze(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(9)

    def __init__(self, size):
        self.size = size

    def reset(self, *, seed=None, options=None):
        return "start", {}

    def step(self, action):
        return "out", self.size, True, False, {}

gymnasium.register("Maze-v0", Maze)
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_package").mkdir()
    files = {
        "questions.csv": code("docs/start.md#your-own-questions", "csv"),
        "short.py": code("docs/writing-environments.md#from-a-reward-function", "python"),
        "warehouse.py": code("docs/writing-environments.md#with-a-tool", "python"),
        "my_package/warehouse.py": code("docs/writing-environments.md#with-a-tool", "python"),
        "my_games.py": MAZE,
        "train.jsonl": json.dumps({"question": "1 and 1?", "answer": "#### 2"}),
        "test.jsonl": json.dumps({"question": "1 and 2?", "answer": "#### 3"}),
    }
    for name, text in files.items():
        Path(name).write_text(text)


@pytest.mark.parametrize("command", doc_blocks.commands("skyrl-gym"), ids=lambda command: command.line)
def test_a_command(command):
    words = command.arguments if command.runs else [*command.arguments, "--help"]
    done = CliRunner().invoke(app, words, input="crane\n\n" * 6, catch_exceptions=False)
    assert done.exit_code == 0 and done.output, done.output


@pytest.mark.parametrize("command", ["warehouse.py:Warehouse", "short.py:short --data=questions.csv"])
def test_the_walk_throughs_environments_pass_the_audit(command):
    output = CliRunner().invoke(app, ["check", *command.split()]).output
    assert [line[:4] for line in output.splitlines()] == ["PASS"] * 10, output


def test_an_id_names_the_environment():
    exec(code("docs/writing-environments.md#giving-it-an-id", "python"), {})
    assert skyrl_gym.spec("warehouse").load().__name__ == "Warehouse"


async def test_an_episode_with_another_trainer(capsys):
    example = code("docs/writing-environments.md#with-another-trainer", "python")
    names = {"sampler": ScriptedSampler(*["crane"] * 6), "tokenizer": tokenizer()}
    await eval(compile(example, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    printed = capsys.readouterr().out.splitlines()
    assert [json.loads(line[: line.index("]") + 1]) for line in printed] == names["sampler"].seen != []


async def test_a_judge_decides_the_reward(serve):
    verdict = {"choices": [{"message": {"role": "assistant", "content": "VERDICT: PASS"}, "finish_reason": "stop"}]}
    example = code("docs/writing-environments.md#graders", "python")
    exec(example.replace("http://127.0.0.1:8000", serve(lambda *_: (200, verdict))), names := {})
    assert (await play(EnvSpec("judged", names["judged"]), "Paris", extras=truth("Paris"))).reward == 1


def test_the_sandbox():
    exec(code("docs/isolation.md#the-sandbox", "python"), names := {})
    assert names["result"].stdout == "hi\n"


async def test_gymnasium_in_both_directions():
    exec(code("docs/data.md#ours-as-a-gymnasium-environment", "python"), names := {})
    assert names["observation"].startswith("No. c:")
    config = tomllib.loads(code("docs/data.md#a-gymnasium-environment-as-ours", "toml"))
    row, settings = read_rows(config["data"]["train_data"][0])[0], config["environment"]["skyrl_gym"]["gymnasium"]
    assert (await play("gymnasium", "left", prompt=row.prompt, extras=row.extras, env_config=settings)).reward == 5


def test_the_public_names_can_be_imported():
    listed = doc_blocks.public_names("skyrl_gym")
    assert listed and all(hasattr(importlib.import_module(each), name) for each in listed for name in listed[each])


def test_the_base_install_has_no_trainer_library():
    needed, waiting = set(), ["skyrl-gym"]
    while waiting:
        for requirement in map(Requirement, requires(waiting.pop()) or ()):
            if requirement.name not in needed and (
                not requirement.marker or requirement.marker.evaluate({"extra": ""})
            ):
                needed.add(requirement.name)
                waiting.append(requirement.name)
    assert "sympy" in needed and not needed & {"torch", "jax", "ray", "transformers"}
