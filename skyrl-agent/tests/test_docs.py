"""The docs' commands and code run, and their tables are the code's."""

import ast
import importlib
import shlex
import signal
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import doc_blocks
import openai
import pytest
import yaml
from doc_blocks import code, exported
from scripted import Scripted, call, play, tokenizer
from typer.testing import CliRunner

from skyrl_agent import load_result
from skyrl_agent.cli import app
from skyrl_agent.config.schema import GeneratorConfig
from skyrl_agent.integrations.backends import backend_of
from skyrl_agent.plan import Plan

PACKAGE = Path(__file__).parents[1]
DOCS = PACKAGE.parent / "docs"
COMMANDS = {command.line: command for command in doc_blocks.commands("skyrl-agent")}
SHORT = ["generator.max_generate_length=2", "generator.max_sequence_length=2048"]
SMALLER = {"check": [], "run": SHORT, "train": [*SHORT, "trainer.max_training_steps=1", "trainer.train_batch_size=1"]}
SMALLER["train"] += ["data.val_data=generated:calculator.py:WordProblems:validation:2"]


@pytest.fixture
def workplace(tiny_model, tmp_path, monkeypatch):
    """A folder in which the docs' model is a tiny one."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(PACKAGE / "examples")
    Path("HuggingFaceTB").mkdir()
    Path("HuggingFaceTB/SmolLM2-135M-Instruct").symlink_to(tiny_model)
    Path("task.yaml").write_text(code("docs/agents.md#train-an-agent", "yaml"))


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_command_runs_or_has_a_valid_task(command, workplace):
    name, task, *rest = command.arguments
    words = [*command.arguments, *SMALLER[name]] if command.runs else [*command.arguments, "--help"]
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0 and ("aved in " if command.runs else "Usage") in done.output, done.output
    assert backend_of(Plan(Path(task), [word for word in rest if "=" in word]).file) is not None


def test_the_proxy_records_a_program_that_you_start(workplace):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    example = code("docs/agents.md#recording-programs-that-you-start", "bash").replace("8100", str(port))
    proxy, program, curl = map(shlex.split, example.splitlines())
    variables, ended = dict(word.split("=") for word in program[:-1]), threading.Event()

    def be_the_program():
        while not ended.wait(0.02):
            with socket.socket() as attempt:
                if attempt.connect_ex(("127.0.0.1", port)) == 0:
                    break
        try:
            with openai.OpenAI(base_url=variables["OPENAI_BASE_URL"], api_key=variables["OPENAI_API_KEY"]) as client:
                client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
            urllib.request.urlopen(curl[1], curl[3].encode(), timeout=60).close()
        finally:
            if not ended.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as thread:
        played = thread.submit(be_the_program)
        try:
            done = CliRunner().invoke(app, proxy[1:], catch_exceptions=False)
        finally:
            ended.set()
    assert done.exit_code == 130 and played.result() is None, done.output
    trajectory = load_result(Path("recorded/episodes/first.json")).trajectory
    assert (trajectory.reward, len(trajectory.turns)) == (1, 1)


def test_the_outside_agent_is_the_examples():
    shown = yaml.safe_load(code("docs/agents.md#training-one", "yaml"))
    example = yaml.safe_load((PACKAGE / "examples/mini_swe_agent/task.yaml").read_text())
    assert shown and all(shown[section].items() <= example[section].items() for section in shown)


async def test_the_first_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("task.yaml").write_text(code("docs/agents.md#train-an-agent", "yaml"))
    names = {"infer_engine": Scripted("<python>print(6 * 7)</python>", "<answer>42</answer>"), "tokenizer": tokenizer()}
    example = code("docs/agents.md#train-an-agent", "python")
    await eval(compile(example, "agents.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert names["trajectories"][0].reward == 1


async def test_the_own_agent_and_the_own_task_run(tmp_path):
    (tmp_path / "twice.py").write_text(code("docs/agents.md#your-own-agent", "python"))
    (tmp_path / "files.py").write_text(code("docs/agents-tasks.md#your-own", "python"))
    assert (await play({"agent": f"{tmp_path}/twice.py:Twice"}, "41", "42")).reward == 1
    task, row = {"task": f"{tmp_path}/files.py:CountFiles", "tools": "bash"}, {"prompt": "How many?", "files": 3}
    replies = call("bash", command="ls | wc -l"), lambda text: text.rpartition("tool\n")[2][0]
    assert (await play(task, *replies, row=row)).reward == 1


@pytest.mark.parametrize("path", [*PACKAGE.glob("examples/*/task.yaml"), *PACKAGE.glob("examples/swe_bench/*.yaml")])
def test_each_example_is_a_valid_task_file(path):
    assert backend_of(Plan(path).file) is not None


def test_every_generator_key_is_described():
    assert [key for key in GeneratorConfig.model_fields if f"`{key}`" not in (DOCS / "agents.md").read_text()] == []


def test_the_public_names_can_be_imported():
    listed = doc_blocks.public_names("skyrl_agent")
    del listed["skyrl_agent.integrations.verl"]  # it imports verl
    assert all(hasattr(importlib.import_module(each), name) for each in listed for name in listed[each])


def test_only_the_public_names_of_siblings_are_used():
    for path in PACKAGE.glob("skyrl_agent/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("skyrl_gym", "skyrl_train")):
                place = PACKAGE.parent / node.module.partition(".")[0].replace("_", "-") / node.module.replace(".", "/")
                public = exported(place / "__init__.py" if place.is_dir() else place.with_suffix(".py"))
                assert {name.name for name in node.names} <= public, path


def test_an_episode_of_version_1_still_loads():
    result = load_result(PACKAGE / "tests/stored/v1/episode.json")
    assert (result.outcome, result.submission, result.trajectory.reward) == ("solved", "42", 1)
    assert tokenizer().decode(result.trajectory.context_ids(1)).endswith("sure?<|im_end|>\n<|im_start|>assistant\n")


def test_the_harbor_task_is_the_examples():
    shown = yaml.safe_load(code("docs/agents-tasks.md#harbor", "yaml"))
    assert shown and shown.items() <= yaml.safe_load((PACKAGE / "examples/harbor/task.yaml").read_text()).items()
