"""The cookbook's own recipes, unpatched, on a real model."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tinker_cookbook
from serving import Server

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def no_price_list():
    """The variables of docs/tx.md. The proxy is a port of our own, on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield {"https_proxy": proxy, "no_proxy": "127.0.0.1,huggingface.co,hf.co"}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, no_price_list):
    with Server(MODEL, tmp_path_factory.mktemp("cookbook") / "state") as server:

        def run(name, log_path, **settings):
            settings |= dict(model_name=MODEL, renderer_name="qwen3_instruct", base_url=server.url, log_path=log_path)
            command = [
                sys.executable,
                "-m",
                f"tinker_cookbook.recipes.{name}.train",
                "behavior_if_log_dir_exists=resume",
            ]
            command += [f"{key}={value}" for key, value in settings.items()]
            env = os.environ | no_price_list | {"TINKER_API_KEY": "tml-cookbook"}  # pragma: allowlist secret
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900, cwd=log_path)
            assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
            return [json.loads(line) for line in (log_path / "metrics.jsonl").read_text().splitlines()]

        yield run


def test_chat_sl_lowers_its_loss_and_resumes(recipe, tmp_path):
    data = Path(tinker_cookbook.__file__).with_name("example_data") / "conversations.jsonl"
    settings = dict(dataset=data, batch_size=8, learning_rate=5e-4, lr_schedule="constant", save_every=4, eval_every=0)
    first = [row["train_mean_nll"] for row in recipe("chat_sl", tmp_path, max_steps=6, **settings)]
    assert len(first) == 6 and sum(first[-2:]) < 0.8 * sum(first[:2])

    # As if it had been killed before its last save.
    saves = (tmp_path / "checkpoints.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "checkpoints.jsonl").write_text(saves[0])
    again = [row["train_mean_nll"] for row in recipe("chat_sl", tmp_path, max_steps=6, **settings)]
    assert again[:4] == first[:4] and len(again) == 6
    assert again[4] < first[4]  # the cookbook saves after a batch, and takes that batch again


def test_math_rl_trains_with_its_default_loss(recipe, tmp_path):
    """So few steps teach this model to answer with a number, and not to add."""
    settings = dict(env="arithmetic", group_size=8, groups_per_batch=6, learning_rate=2e-4, eval_every=0, max_steps=5)
    steps = [row for row in recipe("math_rl", tmp_path, **settings) if "env/all/format" in row]
    assert json.loads((tmp_path / "config.json").read_text())["loss_fn"] == "stable_reinforce"
    assert len(steps) == 5 and max(abs(row["optim/kl_sample_train_v1"]) for row in steps) < 1e-4
    assert steps[-1]["env/all/format"] + steps[-2]["env/all/format"] > 2 * steps[0]["env/all/format"] + 0.1
