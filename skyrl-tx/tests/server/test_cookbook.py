"""The cookbook's own recipes, unpatched."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tinker
import tinker_cookbook
import tiny
from serving import WAIT, Server, datum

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
def on_smollm(tmp_path_factory):
    with Server(MODEL, tmp_path_factory.mktemp("cookbook") / "state", env={"XLA_FLAGS": ""}) as server:
        yield dict(base_url=server.url, model_name=MODEL, renderer_name="qwen3_instruct")


def on_tiny(server, folder):
    model = dict(base_url=server.url, model_name=folder, renderer_name="qwen3_5_disable_thinking")
    return model | dict(lora_rank=8, group_size=32, groups_per_batch=1, max_tokens=32, eval_every=0)


@pytest.fixture
def recipe(no_price_list):
    def run(name, log_path, **settings):
        settings |= dict(log_path=log_path)
        command = [sys.executable, "-m", f"tinker_cookbook.recipes.{name}", "behavior_if_log_dir_exists=resume"]
        command += [f"{key}={value}" for key, value in settings.items()]
        env = os.environ | no_price_list | {"TINKER_API_KEY": "tml-cookbook"}  # pragma: allowlist secret
        env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_DATASETS_CACHE": str(log_path / "datasets")}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900, cwd=log_path)
        assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
        return [json.loads(line) for line in (log_path / "metrics.jsonl").read_text().splitlines()]

    return run


def test_chat_sl_lowers_its_loss_and_resumes(recipe, on_smollm, tmp_path):
    data = Path(tinker_cookbook.__file__).with_name("example_data") / "conversations.jsonl"
    settings = dict(dataset=data, batch_size=8, learning_rate=5e-4, lr_schedule="constant", save_every=4, eval_every=0)
    settings |= on_smollm
    first = [row["train_mean_nll"] for row in recipe("chat_sl.train", tmp_path, max_steps=6, **settings)]
    assert len(first) == 6 and sum(first[-2:]) < 0.8 * sum(first[:2])

    # As if it had been killed before its last save.
    saves = (tmp_path / "checkpoints.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "checkpoints.jsonl").write_text(saves[0])
    again = [row["train_mean_nll"] for row in recipe("chat_sl.train", tmp_path, max_steps=6, **settings)]
    assert again[:4] == first[:4] and len(again) == 6
    assert again[4] < first[4]  # the cookbook saves after a batch, and takes that batch again


def test_math_rl_trains_with_its_default_loss(recipe, on_smollm, tmp_path):
    """So few steps teach this model to answer with a number, and not to add."""
    settings = dict(env="arithmetic", group_size=8, groups_per_batch=6, learning_rate=2e-4, eval_every=0, max_steps=5)
    steps = [row for row in recipe("math_rl.train", tmp_path, **on_smollm, **settings) if "env/all/format" in row]
    assert json.loads((tmp_path / "config.json").read_text())["loss_fn"] == "stable_reinforce"
    assert len(steps) == 5 and max(abs(row["optim/kl_sample_train_v1"]) for row in steps) < 1e-4
    assert steps[-1]["env/all/format"] + steps[-2]["env/all/format"] > 2 * steps[0]["env/all/format"] + 0.1


def test_math_rl_trains_a_hybrid(recipe, server, folder_of, tmp_path):
    """A random model ends one turn in ten in time. That is its only reward, and too little to show in a few steps."""
    settings = on_tiny(server, folder_of("qwen3_5")) | dict(env="arithmetic", learning_rate=1e-2, max_steps=4)
    steps = [row for row in recipe("math_rl.train", tmp_path, **settings) if "env/all/format" in row]
    assert len(steps) == 4 and max(abs(row["optim/kl_sample_train_v1"]) for row in steps) < 1e-4
    path = json.loads((tmp_path / "checkpoints.jsonl").read_text().splitlines()[-1])["sampler_path"]
    trained = server.client("tml-cookbook").create_sampling_client(path).result(WAIT)
    (tokens,) = tiny.sequences(77)
    after = trained.compute_logprobs(tinker.ModelInput.from_ints(tokens)).result(WAIT)[1:]
    assert np.abs(after - tiny.next_logprobs(tiny.stock(folder_of("qwen3_5")), tokens).detach().numpy()).mean() > 0.05


def test_distillation_from_another_base_model_lowers_the_kl(recipe, server, folder_of, tmp_path):
    """The teacher has learnt to use a quarter of the tokens. benchmarks/distillation.py has real models."""
    teacher = server.trainer("tml-cookbook", model=folder_of("qwen2"))
    for seed in range(20):
        targets, weights = np.random.default_rng(seed).permutation(64), np.ones(64, np.float32)
        batch = [datum(each, target_tokens=targets, weights=weights) for each in tiny.sequences(*[65] * 8, seed=seed)]
        teacher.forward_backward(batch, "cross_entropy")
        teacher.optim_step(tinker.AdamParams(learning_rate=1e-2))
    path = teacher.save_weights_for_sampler("teacher").result(WAIT).path
    # `datasets` reads a folder of the name that the recipe asks the hub for.
    (data := tmp_path / "zwhe99" / "DeepMath-103K").mkdir(parents=True)
    (data / "train.jsonl").write_text((json.dumps({"question": "Why?"}) + "\n") * 8)
    settings = on_tiny(server, folder_of("qwen3")) | dict(learning_rate=1e-2, max_steps=6, group_size=16)
    settings |= dict(teacher_model=folder_of("qwen2"), teacher_checkpoint=path)
    kls = [row["teacher_kl"] for row in recipe("distillation.on_policy_distillation", tmp_path, **settings)]
    assert len(kls) == 6 and kls[-1] < 0.5 * kls[0]
