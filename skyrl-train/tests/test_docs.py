"""The docs' commands and code run. In the folder that they run in, the models' names lead to tiny models."""

import contextlib
import importlib
import itertools
import json
import logging
import re
import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import config_reference
import doc_blocks
import pytest
import tiny
from doc_blocks import code
from servers import native_server
from typer.testing import CliRunner

from skyrl_gym import cli as gym
from skyrl_train import load_config, train
from skyrl_train.config.effects import check_effects, refuse_foreign_overrides
from skyrl_train.config.schema import load_with_overrides
from skyrl_train.entrypoints import main_base
from skyrl_train.entrypoints.cli import app

PACKAGE = Path(__file__).parents[1]
COMMANDS = doc_blocks.commands("skyrl-train")
ONE_STEP = ["trainer.max_training_steps=1"]
SHORT = ["generator.sampling_params.max_generate_length=2", "generator.kv_cache_tokens=65536"]
SMALLER = {
    "rl": [*ONE_STEP, *SHORT],
    "preflight": SHORT,
    "eval": [*SHORT, "data.val_data=generated:smallest_number:validation:4"],
    "synthesize": [*SHORT, "data.min_reward=0"],  # a tiny model solves nothing
    "sft": ONE_STEP,
}


@pytest.fixture(scope="module")
def furnished(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("docs")
    (folder / "examples").symlink_to(PACKAGE / "examples")
    for size in ("135M", "360M"):
        shutil.copytree(tiny_model(), folder / f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    tiny.save(folder / "Qwen/Qwen3-30B-A3B", "qwen3_moe", num_experts=8, num_hidden_layers=4)
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    files = {
        "questions.csv": code("docs/start.md#your-own-questions", "csv"),
        "warehouse.py": code("docs/writing-environments.md#with-a-tool", "python"),
        "mine.py": code("docs/algorithms.md#your-own-algorithm", "python"),
        "generator.py": code("docs/writing-environments.md#your-own-generator", "python"),
        "chats.jsonl": json.dumps({"messages": chat}),
        "pairs.jsonl": json.dumps({"prompt": "hi", "chosen": "hello", "rejected": "no"}),
        "test.csv": "question,answer\n1 and 1?,2\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    with contextlib.chdir(folder):
        invoke(gym.app, "prepare", "gsm8k", "--train=questions.csv", "--validation=test.csv")
    return folder


@pytest.fixture
def workplace(furnished, monkeypatch):
    """A command takes over its process's loggers and sets variables. Here that ends with the test."""
    monkeypatch.chdir(furnished)
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for logger in map(logging.getLogger, ("skyrl_train", "skyrl_gym")):
        for name in ("handlers", "level", "propagate"):
            monkeypatch.setattr(logger, name, getattr(logger, name))
    yield furnished
    shutil.rmtree(furnished / "outputs", ignore_errors=True)


def invoke(program, *words):
    done = CliRunner().invoke(program, words, catch_exceptions=False)
    assert done.exit_code == 0, (words, done.output)
    return done.output


def logged():
    paths = Path("outputs").glob("*/metrics.jsonl")
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


@pytest.mark.parametrize("page", doc_blocks.pages_that_run("skyrl-train"))
def test_a_pages_commands_run_in_order(page, workplace, configure, capsys):
    for name, *arguments in (command.arguments for command in COMMANDS if command.page == page and command.runs):
        for folder in arguments if name == "monitor" else ():
            if folder.startswith("outputs/"):
                train(configure(f"trainer.output_dir={folder}", *ONE_STEP))
        assert invoke(app, name, *arguments, *SMALLER.get(name, ()))
    assert not any(line.get("rollout/failed") or line.get("eval/all/failed") for line in logged())
    if page == "docs/start.md":
        exec(code("docs/start.md#the-result", "python"), names := {})
        assert names["chat"].model.config.hidden_size == 32 and capsys.readouterr().out


def test_the_commands_that_are_not_run_have_valid_configs(workplace):
    held_back = [command for command in COMMANDS if not command.runs and command.arguments[0] not in ("export", "view")]
    for command in held_back:
        arguments = [*itertools.takewhile(lambda word: word not in ("--host", "--port"), command.arguments[1:])]
        config, overridden = load_with_overrides(arguments)
        name = "rl" if command.arguments[0] in ("inference", "trainer", "orchestrator") else command.arguments[0]
        refuse_foreign_overrides(name, overridden)
        check_effects(config, name)
        if config.trainer.placement.on_ray:
            assert "# on Ray: " in invoke(app, name, "--dry-run", *arguments)
    assert len(held_back) > 10


@pytest.mark.parametrize(
    "text",
    [
        code("docs/data.md#a-gymnasium-environment-as-ours", "toml"),
        code("docs/data.md#a-verifiers-environment", "toml"),
        code("docs/data.md#an-openenv-server", "toml"),
    ],
    ids=["gymnasium", "verifiers", "openenv"],
)
def test_an_adapters_config_loads(text, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    config = load_config([f"@{tmp_path / 'run.toml'}"])
    assert config.environment.skyrl_gym == tomllib.loads(text)["environment"]["skyrl_gym"]
    assert [source.split(":")[1] for source in config.data.train_data] == list(config.environment.skyrl_gym)


def test_the_config_of_several_teachers_loads(tmp_path):
    (tmp_path / "run.toml").write_text(code("docs/supervised.md#several-teachers", "toml"))
    teachers = load_config([f"@{tmp_path / 'run.toml'}"]).trainer.teacher.by_role()
    assert [bool(each.server_url) for each in teachers.values()] == [False, False, True]


def test_a_run_from_python(workplace):
    example = code("docs/training.md#a-run", "python")
    exec(example.replace('"trainer.seed=1"', f"*{SMALLER['rl']}"), names := {})
    assert names["result"].step == 1


def test_the_readmes_call(workplace):
    example = code("README.md#skyrl", "python")
    exec(example.replace("train(", "train(config, "), names := {"config": load_config(SHORT)})
    assert names["result"].step == 2


def test_a_run_from_keywords(workplace, capsys):
    example = code("docs/python.md#a-run-from-keywords", "python")
    exec(example.replace("> 0.9", ">= 0"), names := {})
    assert names["result"].step == 1 and "/export " in capsys.readouterr().out


def test_plain_functions_as_tools_and_a_choice_of_prompts(workplace, tmp_path):
    tiny.save(tmp_path, max_position_embeddings=1024)  # the tool's description is longer than the usual context
    exec(code("docs/python.md#choosing-prompts", "python"), names := {})
    names["config"] = {"generator": {"n_samples_per_prompt": 2, "sampling_params": {"max_generate_length": 2}}}
    example = code("docs/python.md#tools", "python").replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(tmp_path))
    example = example.replace("train(", "train(config, choose_prompts=easy_first, ")
    exec(example.replace('"answer":', '"level": a % 4, "answer":'), names)
    [line] = names["result"].metrics
    assert (line["rollout/skipped_prompts"], line["episodes/Chat/scored"]) == (4, 8)


@pytest.mark.integrations
def test_the_trl_script_runs_in_trl_and_its_port_learns(workplace):
    lines = code("docs/python.md#port-a-trl-script", "diff").splitlines()
    theirs, ours = ("\n".join(line[1:] for line in lines if line[:1] != other) for other in "+-")
    exec(theirs.replace("max_steps=20", "max_steps=1, use_cpu=True, bf16=False, save_strategy='no'"), {})
    exec(ours.replace("5e-4", "3e-3"), names := {})  # a random model has further to go
    first, last = names["result"].metrics[0], names["result"].metrics[-1]
    assert first["eval/all/reward/brief"] < 0.1 and last["eval/all/reward/brief"] > 0.7  # it cannot compare numbers
    parts = last["reward/correct"] + 0.2 * last["reward/brief"]
    assert last["reward/avg_raw_reward"] == pytest.approx(parts) and tiny.stock(names["result"].model_path)


def test_public_skyrls_two_ways_to_start(workplace, arguments, monkeypatch, tmp_path):
    [launch] = [command for command in doc_blocks.commands("python") if main_base.__name__ in command.line]
    main_base.main([*launch.arguments[2:], *SMALLER["rl"]])
    monkeypatch.setattr(sys, "argv", ["script.py", *arguments, *ONE_STEP])
    exec(code("docs/python.md#scripts-built-on-baseppoexp", "python"), {})
    assert all((run / "checkpoints/global_step_1").is_dir() for run in (Path("outputs/gsm8k"), tmp_path / "run"))


def test_the_plug_in_and_the_generator_train(workplace, configure):
    own = "trainer.algorithm={advantage_estimator: above_average, policy_loss_type: imitate, params: {bonus: 2.0}}"
    files = ["trainer.plugins=mine.py", "generator.generator_class=generator.py:Terse"]
    lines = train(configure(own, *files, "trainer.max_training_steps=20")).metrics
    assert lines[1]["rollout/reply_length"] > 3 and lines[-1]["rollout/reply_length"] < 1.5


def test_the_client_of_the_inference_server(tiny_model, monkeypatch):
    monkeypatch.setenv("SKYRL_API_KEY", "open sesame")
    example, names = code("docs/engines.md#the-inference-server", "python"), {}
    with contextlib.closing(native_server(tiny_model(), key="open sesame")) as server:
        exec(example.replace("http://127.0.0.1:8000", server.url), names)
        names["client"].close()
    assert 0 < names["reply"].usage.completion_tokens <= 64


def test_the_config_reference_is_current(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [config_reference.__file__])
    runpy.run_path(config_reference.__file__, run_name="__main__")
    assert capsys.readouterr().out == config_reference.PAGE.read_text()


def test_the_public_names_can_be_imported():
    listed = doc_blocks.public_names("skyrl_train")
    assert listed and all(hasattr(importlib.import_module(each), name) for each in listed for name in listed[each])


def test_a_dry_run_prints_a_config_and_writes_nothing(workplace, arguments, configure, tmp_path):
    printed = invoke(app, "rl", "--dry-run", *arguments, "trainer.algorithm.preset=ppo")
    (tmp_path / "printed.toml").write_text(printed)
    assert load_config([f"@{tmp_path / 'printed.toml'}"]) == configure("trainer.algorithm.preset=ppo")
    assert re.search(r"critic.*\n(.*\n)+# +[\d.]+  at the peak", printed) and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_four_commands_in_a_row(command, tmp_path):
    (tmp_path / "examples").symlink_to(PACKAGE / "examples")
    chain = [each.arguments for each in COMMANDS if each.page == "docs/monitoring.md"][-4:]
    assert [words[0] for words in chain] == ["synthesize", "sft", "rl", "eval"]
    for words in chain:
        done = command(*words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in (tmp_path / "outputs/eval/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [2, 4]
    assert lines[-1]["eval/all/avg_score"] > 0.2  # the model that the chain began with scores 0


@pytest.mark.integrations
def test_pandas_and_duckdb_read_the_episodes(configure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, names = train(configure("trainer.output_dir=outputs/first", "data.val_data=[]")), {}
    exec(code("docs/monitoring.md#every-episode-is-kept", "python"), names)
    rewards = [line["reward/avg_raw_reward"] for line in result.metrics]
    assert [*names["episodes"].groupby("step")["reward"].mean()] == pytest.approx(rewards)
    assert [reward for _, reward in names["by_step"].fetchall()] == pytest.approx(rewards)
