"""A tiny model, through the real skyrl-train and a real skyrl-tx."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from skyrl_agent import Agent, Task, load_result
from skyrl_agent.cli import app
from skyrl_agent.integrations.skyrl_train import train
from skyrl_gym.error import ConfigError

TX = Path(__file__).parents[2] / "skyrl-tx/.venv/bin/tx"
SGLANG = Path(os.environ.get("SKYRL_TEST_TOOLS", Path(__file__).parents[2] / ".tools"), "sglang/bin/python")


class Letters(Task):
    def grade(self, runtime, row, submission):
        return sum(letter.isascii() and letter.isalpha() for letter in submission) / 6


class Branching(Agent):
    """Goes on from a reply, and then starts afresh."""

    async def run(self, episode, assignment, runtime):
        first = await episode.ask(opening := episode.start(assignment.messages))
        await episode.ask(episode.extend(opening, first, [{"role": "user", "content": "More."}]))
        return (await episode.ask(episode.start([{"role": "user", "content": "Anew."}]))).text


@pytest.fixture
def task(tiny_model, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt\n" + "".join(f"Row {number}\n" for number in range(2)))
    keys = {
        "agent": f"{__file__}:Branching",
        "task": f"{__file__}:Letters",
        "data": {"train_data": "rows.csv", "val_data": "rows.csv"},
        "generator": {"model": tiny_model, "max_generate_length": 6, "eval_temperature": 1, "max_sequence_length": 256},
        "trainer": {
            "output_dir": str(tmp_path / "run"),
            "train_batch_size": 2,
            "max_training_steps": 2,
            "policy": {"model": {"lora": {"rank": 4}}, "optimizer_config": {"lr": 0.01}},
        },
    }
    (path := tmp_path / "task.yaml").write_text(yaml.safe_dump(keys))
    return path


def command(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def trains_on_exact_tokens(lines):
    assert [line["step"] for line in lines] == [0, 1, 2] and lines[1]["policy/logprob_gap"] < 1e-4
    assert all(line["rollout/failed"] == 0 and line["policy/grad_norm"] > 0 for line in lines[1:])


def test_branching_episodes_train_on_their_true_contexts(task, tmp_path):
    assert "Trained to step 2" in command("train", task)
    trains_on_exact_tokens([*map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())])


def test_it_trains_asynchronously(task):
    lines = train(
        task, ["trainer.max_staleness=1", "trainer.asynchrony.mode=fixed", "trainer.max_training_steps=4"]
    ).metrics
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4] and all(
        line["policy/grad_norm"] > 0 for line in lines[1:]
    )
    assert max(line["staleness/max_version_gap"] for line in lines[1:]) == 1


def test_an_episode_that_is_cut_is_scored_and_carries_no_loss(task):
    [_, step] = train(task, ["generator.max_turns=2", "trainer.max_training_steps=1"]).metrics
    assert step["reward/avg_raw_reward"] > 0 and step["reward/uniform_groups"] == 0
    assert step.get("policy/grad_norm", 0) == 0


def sampled_as_transformers_scores(path, model):
    import torch
    from transformers import AutoModelForCausalLM

    stock, trajectory = AutoModelForCausalLM.from_pretrained(model), load_result(path).trajectory
    assert len(trajectory.turns) == 3
    for at, turn in enumerate(trajectory.turns):
        context = trajectory.context_ids(at)
        logits = stock(torch.tensor([context + turn.reply.ids])).logits[0, len(context) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(turn.reply.ids)), turn.reply.ids]
        assert turn.reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_saved_episode_has_the_models_own_logprobs(task, tmp_path, tiny_model):
    command("run", task, "--output-dir", tmp_path / "out")
    sampled_as_transformers_scores(tmp_path / "out/episodes/000000-0.json", tiny_model)


def test_an_api_cannot_train(task):
    with pytest.raises(ConfigError, match="only evaluates"):
        train(task, ["backend={name: openai, url: 'http://127.0.0.1:1'}"])


@contextlib.contextmanager
def started(arguments, log, pattern):
    with log.open("w") as file, subprocess.Popen(arguments, stderr=file) as process:
        try:
            deadline = time.monotonic() + 600
            while not (found := re.search(pattern, log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield found[1], process
        finally:
            process.kill()


@pytest.mark.integrations
def test_the_same_task_file_trains_and_evaluates_through_skyrl_tx(task, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "tml-test")
    assert TX.exists(), "skyrl-tx is not installed; run bash skyrl-agent/integration.sh"
    serve = [TX, "serve", "--base-model", tiny_model, "--state-dir", tmp_path / "tx", "--port", "0"]
    with started(serve, tmp_path / "log", r"at (http\S+)\n") as (url, _):
        backend = f"backend={{name: tinker, url: '{url}'}}"
        trains_on_exact_tokens(train(task, [backend]).metrics)
        command("run", task, backend, "--output-dir", tmp_path / "out")
    sampled_as_transformers_scores(tmp_path / "out/episodes/000000-0.json", tiny_model)


@pytest.mark.sglang
def test_the_same_task_file_trains_on_ray_with_sglang(task, tmp_path):
    assert SGLANG.exists(), "run bash skyrl-train/tests/engine-environments.sh sglang"
    placed = "trainer.placement={policy_num_gpus_per_node: 1, num_env_workers: 1, cpus_per_worker: 0.5}"
    backend = f"backend={{name: skyrl-train, engine: {{backend: sglang, engine_python: '{SGLANG}'}}}}"
    words = [Path(sys.executable).with_name("skyrl-agent"), "train", task, placed, backend]
    words.append("trainer.policy.model.lora.rank=0")
    done = subprocess.run(
        words, capture_output=True, text=True, env=os.environ | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    )
    assert done.returncode == 0, done.stderr
    trains_on_exact_tokens([*map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())])


@pytest.mark.integrations
def test_the_proxy_command_serves_a_model_that_run_can_evaluate(task, tmp_path, tiny_model):
    flags = "--port=0", f"--output-dir={tmp_path / 'proxy'}"
    proxy = [Path(sys.executable).with_name("skyrl-agent"), "proxy", task, *flags]
    with started(proxy, tmp_path / "log", r"at (http\S+)\n") as (url, process):
        (tmp_path / "one.csv").write_text("prompt\nHello\n")
        backend = f"backend={{name: openai, url: '{url}'}}"
        assert "0 failed" in command("run", task, backend, "data.val_data=one.csv", "--output-dir", tmp_path / "out")
        process.terminate()
        assert process.wait(300) == 130
    sampled_as_transformers_scores(tmp_path / "proxy/episodes/NAME.json", tiny_model)


def test_a_change_to_a_tasks_code_is_noticed(task, tmp_path, caplog):
    code = "from skyrl_agent import Task\nclass Own(Task):\n    def grade(self, runtime, row, reply): return {}\n"
    for reward in ("len(reply)", "-len(reply)"):
        (tmp_path / "own.py").write_text(code.format(reward))
        train(task, ["task=own.py:Own", "trainer.max_training_steps=1"])
    assert "nothing was trained" in caplog.messages[-1] and "own.py has changed" in caplog.messages[-1]
