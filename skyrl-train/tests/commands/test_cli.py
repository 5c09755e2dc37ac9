import json
import os
import platform
import subprocess
import sys

import pytest
import tiny
from conftest import ENVS

from skyrl_train import train
from skyrl_train.error import Error

TRACE_IMPORTS = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}


def split_imports(stderr):
    lines = stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    return imported, [line for line in lines if not line.startswith("import time:")]


@pytest.mark.parametrize("words", [["--help"], ["rl", "--help"]])
def test_help_imports_nothing_heavy(command, words):
    done = command(*words, env=TRACE_IMPORTS)
    imported, _ = split_imports(done.stderr)
    assert done.returncode == 0 and "Usage: skyrl-train" in done.stdout
    assert "typer" in imported and not imported & {"torch", "transformers", "numpy", "skyrl_gym"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("trainer.trian_batch_size=2", "The nearest known one is 'trainer.train_batch_size'"),
        ("@absent.toml", "absent.toml"),
        ("data.val_data=absent.jsonl", "absent.jsonl"),
        ("data.train_data=bad.jsonl", "bad.jsonl, line 2"),
        ("environment.env_class=gsm8k", "six.jsonl, line 1"),
        ("environment.env_class=gsm9k", "Did you mean 'gsm8k'?"),
        ("environment.env_class=absent.py:Env", "absent.py"),
        ("environment.env_class=null", "set environment.env_class"),
        ("environment.skyrl_gym.leter.size=1", "would have no effect"),
    ],
)
def test_a_mistake_gives_one_line_before_torch_is_imported(command, arguments, tmp_path, mistake, message):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": 7}\n{"prompt": "b"}\n')
    done = command("rl", *arguments, mistake, cwd=tmp_path, env=TRACE_IMPORTS)
    imported, [line] = split_imports(done.stderr)
    assert done.returncode == 1 and line.startswith("error: ") and message in line
    assert "torch" not in imported and not (tmp_path / "run").exists()


def test_preflight_refuses_what_rl_would(command, arguments):
    done = command("preflight", *arguments, "trainer.algorithm.dpo_beta=1")
    assert done.returncode == 1 and "read by dpo, not by rl" in done.stderr


def test_an_unknown_model_gives_one_line(command, arguments):
    done = command(
        "rl", *arguments, "trainer.policy.model.path=nobody/nothing", env={**os.environ, "HF_HUB_OFFLINE": "1"}
    )
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "'nobody/nothing' is not a folder" in line


@pytest.mark.parametrize(
    ("model", "mistake", "message"),
    [
        ({}, "generator.n_samples_per_prompt=1", "must be at least 2"),
        ({}, "trainer.algorithm.advantage_estimator=grop", "choose from .*grpo"),
        ({}, "trainer.algorithm.policy_loss_type=ppo", "choose from .*regular"),
        ({}, "generator.sampling_params.temperature=0", "greedy"),
        ({}, "trainer.algorithm.policy_loss_type=dpo", "needs pairs"),
        ({}, "generator.chat_template=absent.jinja", "cannot read absent.jinja"),
        ({}, "trainer.policy.model.lora={rank: 2, target_modules: [qproj]}", "no layer 'qproj' .*q_proj"),
        ({}, "generator.max_sequence_length=513", "context is 512"),
        ({}, "generator.sampling_params.stop_token_ids=[999]", "holds 999"),
        ({"architecture": "bert"}, "trainer.seed=0", "no causal language model"),
    ],
)
def test_what_needs_no_weights_is_checked_without_them(configure, tmp_path, model, mistake, message):
    tiny.config(**model).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    with pytest.raises(Error, match=message):
        train(configure(f"trainer.policy.model.path={tmp_path / 'model'}", mistake))


def test_an_episode_that_hangs_and_one_that_raises_are_counted_and_the_process_exits(
    command, arguments, write_rows, tmp_path
):
    rows = write_rows([{"prompt": "say", "row": 0, "fault": fault} for fault in ("hang", "raise", "none", "none")])
    faulty = [f"environment.env_class={ENVS}:Faulty", f"data.train_data={rows}", "generator.env_timeout=3"]
    sizes = ["trainer.train_batch_size=4", "generator.n_samples_per_prompt=2", "trainer.max_training_steps=1"]
    done = command("rl", *arguments, *faulty, *sizes)
    assert done.returncode == 0, done.stderr
    line = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert (line["rollout/failed"], line["episodes/Faulty/timeouts"], line["episodes/Faulty/errors"]) == (4, 2, 2)
    assert "4 of 8 episodes failed" in done.stderr
    assert "score before training" in done.stdout and str(tmp_path / "run" / "report.html") in done.stdout


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
@pytest.mark.parametrize("words", [["skyrl_train", "rl"], ["skyrl_train.entrypoints.main_base"]], ids=["rl", "public"])
def test_no_thread_has_an_arena_of_its_own(arguments, tmp_path, words):
    """With a second arena the compute thread may get that one, and pay a fault for each page of each large tensor."""
    code = "import atexit, ctypes, runpy, sys; atexit.register(ctypes.CDLL(None).malloc_stats)\n"
    code += "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", code, *words, *arguments, "data.val_data=absent.jsonl"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=TRACE_IMPORTS)
    imported, lines = split_imports(done.stderr)
    assert "absent.jsonl" in lines[0] and "pyarrow" in imported  # which starts a thread
    assert [line for line in lines if line.startswith("Arena")] == ["Arena 0:"]
