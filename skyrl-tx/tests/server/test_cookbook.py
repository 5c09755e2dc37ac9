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
from serving import WAIT, Server

pytestmark = pytest.mark.slow

MODEL, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(scope="module")
def no_price_list():
    """The variables of docs/tx.md. The proxy is a port of our own, on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield {"https_proxy": proxy, "no_proxy": "127.0.0.1,huggingface.co,hf.co"}


@pytest.fixture(scope="module")
def real(tmp_path_factory, folder_of):
    state, others = tmp_path_factory.mktemp("cookbook") / "state", [TEACHER, folder_of("qwen3_5")]
    with Server(MODEL, state, others=others, env={"XLA_FLAGS": ""}) as server:
        yield server


@pytest.fixture
def recipe(real, no_price_list):
    def run(name, log_path, **settings):
        settings = (
            dict(model_name=MODEL, renderer_name="qwen3_instruct", base_url=real.url, log_path=log_path) | settings
        )
        command = [sys.executable, "-m", f"tinker_cookbook.recipes.{name}", "behavior_if_log_dir_exists=resume"]
        command += [f"{key}={value}" for key, value in settings.items()]
        env = os.environ | no_price_list | {"TINKER_API_KEY": "tml-cookbook"}  # pragma: allowlist secret
        env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_DATASETS_CACHE": str(log_path / "datasets")}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900, cwd=log_path)
        assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
        return [json.loads(line) for line in (log_path / "metrics.jsonl").read_text().splitlines()]

    return run


def test_chat_sl_lowers_its_loss_and_resumes(recipe, tmp_path):
    data = Path(tinker_cookbook.__file__).with_name("example_data") / "conversations.jsonl"
    settings = dict(dataset=data, batch_size=8, learning_rate=5e-4, lr_schedule="constant", save_every=4, eval_every=0)
    first = [row["train_mean_nll"] for row in recipe("chat_sl.train", tmp_path, max_steps=6, **settings)]
    assert len(first) == 6 and sum(first[-2:]) < 0.8 * sum(first[:2])

    # As if it had been killed before its last save.
    saves = (tmp_path / "checkpoints.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "checkpoints.jsonl").write_text(saves[0])
    again = [row["train_mean_nll"] for row in recipe("chat_sl.train", tmp_path, max_steps=6, **settings)]
    assert again[:4] == first[:4] and len(again) == 6
    assert again[4] < first[4]  # the cookbook saves after a batch, and takes that batch again


def test_math_rl_trains_with_its_default_loss(recipe, tmp_path):
    """So few steps teach this model to answer with a number, and not to add."""
    settings = dict(env="arithmetic", group_size=8, groups_per_batch=6, learning_rate=2e-4, eval_every=0, max_steps=5)
    steps = [row for row in recipe("math_rl.train", tmp_path, **settings) if "env/all/format" in row]
    assert json.loads((tmp_path / "config.json").read_text())["loss_fn"] == "stable_reinforce"
    assert len(steps) == 5 and max(abs(row["optim/kl_sample_train_v1"]) for row in steps) < 1e-4
    assert steps[-1]["env/all/format"] + steps[-2]["env/all/format"] > 2 * steps[0]["env/all/format"] + 0.1


def test_math_rl_trains_a_hybrid(recipe, folder_of, tmp_path):
    """A random model seldom ends its turn in time, which is all that it can learn here."""
    settings = dict(env="arithmetic", group_size=64, groups_per_batch=4, learning_rate=5e-3, eval_every=0, max_steps=5)
    settings |= dict(model_name=folder_of("qwen3_5"), renderer_name="qwen3_5_disable_thinking", lora_rank=8)
    steps = [row for row in recipe("math_rl.train", tmp_path, **settings) if "env/all/format" in row]
    print([(row["env/all/format"], row["optim/kl_sample_train_v1"]) for row in steps])
    assert len(steps) == 5 and max(abs(row["optim/kl_sample_train_v1"]) for row in steps) < 1e-4
    assert steps[-1]["env/all/format"] > 2 * steps[0]["env/all/format"] + 0.1


def test_distillation_from_a_larger_model_lowers_the_kl(recipe, real, tmp_path):
    # `datasets` reads a folder of the name that the recipe asks the hub for.
    (data := tmp_path / "zwhe99" / "DeepMath-103K").mkdir(parents=True)
    questions = [f"What is {11 + 7 * at} + {3 + at}?" for at in range(40)]
    (data / "train.jsonl").write_text("".join(json.dumps({"question": each}) + "\n" for each in questions))
    settings = dict(teacher_model=TEACHER, groups_per_batch=4, group_size=4, max_tokens=12, lora_rank=8, max_steps=6)
    steps = recipe("distillation.on_policy_distillation", tmp_path, learning_rate=3e-4, eval_every=0, **settings)
    print([row.get("teacher_kl") for row in steps])
    path = json.loads((tmp_path / "checkpoints.jsonl").read_text().splitlines()[-1])["sampler_path"]
    client = real.client("tml-cookbook")
    teacher = client.create_sampling_client(base_model=TEACHER).result(WAIT)

    def kl(student):
        """A token's KL from the student to the teacher, along the student's own replies to an unseen question."""
        prompt = student.get_tokenizer().encode("<|im_start|>user\nWhat is 58 + 27?<|im_end|>\n<|im_start|>assistant\n")
        params = tinker.SamplingParams(max_tokens=12, seed=0)
        replies = student.sample(tinker.ModelInput.from_ints(prompt), 12, params).result(WAIT).sequences
        scores = [teacher.compute_logprobs(tinker.ModelInput.from_ints(prompt + each.tokens)) for each in replies]
        gaps = [
            np.subtract(one.logprobs, other.result(WAIT)[len(prompt) :])
            for one, other in zip(replies, scores, strict=True)
        ]
        return np.concatenate(gaps).mean()

    before, after = (kl(client.create_sampling_client(each, base_model=MODEL).result(WAIT)) for each in (None, path))
    print(before, after)
    assert after < 0.8 * before
