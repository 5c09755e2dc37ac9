"""The GPU examples pass `--dry-run`, on their models' shapes and with no weights."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml
from transformers import AutoConfig

from skyrl_train import load_config
from skyrl_train.entrypoints.api import dry_run
from skyrl_train.setup.plan import plan_episodes

PACKAGE = Path(__file__).parents[1]
EXAMPLES = PACKAGE / "examples" / "gsm8k"
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_MOE = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "mlp_only_layers": []}
SHAPES = {  # from the models' config.json
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", (1536, 8960, 28, 12, 2), {"tie_word_embeddings": True}),
    "Qwen/Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8), {"head_dim": 128}),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), {"head_dim": 128, **_MOE}),
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    for n in (1, 2):
        (folder / f"{n}.jsonl").write_text(json.dumps({"question": f"{n} and 0?", "answer": f"#### {n}"}))
    gym = Path(sys.executable).with_name("skyrl-gym")
    subprocess.run([gym, "prepare", "gsm8k", "--train", "1.jsonl", "--validation", "2.jsonl"], check=True, cwd=folder)
    return folder


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, prepared):
    """A folder in which the examples' model names and data files are found."""
    monkeypatch.chdir(tmp_path)
    for name, (architecture, sizes, own) in SHAPES.items():
        shape = dict(zip(_SIZES, sizes, strict=True)) | own
        tiny.config(architecture, vocab_size=151936, max_position_embeddings=32768, **shape).save_pretrained(name)
        tiny.tokenizer().save_pretrained(name)
    AutoConfig.for_model("qwen3_5").save_pretrained("Qwen/Qwen3.5-9B")  # its defaults are that model's
    tiny.tokenizer().save_pretrained("Qwen/Qwen3.5-9B")
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def planned(capsys):
    def planned(*words):
        dry_run(plan_episodes("rl", load_config([*words, "trainer.gpu_memory_gb=80"])))
        return capsys.readouterr().out

    return planned


def check(printed, gpus, billions):
    placed = re.search(r"# on Ray: (.*)", printed)[1]
    assert sum(map(int, re.findall(r"(\d+) GPU", placed))) == gpus
    assert float(re.search(r"a checkpoint takes ([\d.]+) GB", printed)[1]) == pytest.approx(12 * billions, rel=0.01)
    assert float(re.search(r"([\d.]+)  at the peak", printed)[1]) < 80


@pytest.mark.parametrize(
    "name, gpus, billions", [("qwen3-8b", 8, 8.19), ("qwen3.5-9b", 8, 8.95), ("qwen3-30b-a3b", 64, 30.5)]
)
def test_a_config(planned, name, gpus, billions):
    check(planned(f"@{EXAMPLES / name}.toml"), gpus, billions)


def test_the_config_for_one_small_card(capsys):
    dry_run(plan_episodes("rl", load_config([f"@{EXAMPLES}/qwen3-8b-one-card.toml", "trainer.gpu_memory_gb=24"])))
    assert "# it fits on GPUs of 24 GB" in capsys.readouterr().out


@pytest.mark.parametrize("recipe, gpus", [("reverse_text", 1), ("alphabet_sort", 1), ("wordle", 8), ("wiki_search", 4)])
def test_a_recipes_gpu_config(planned, recipe, gpus):
    shutil.copytree("Qwen/Qwen2.5-1.5B-Instruct", "outputs/reverse_text/sft-gpu/export")
    printed = planned(f"@{EXAMPLES.parent / recipe}/gpu.toml")
    assert (
        f"num_inference_engines = {gpus}\n" in printed and float(re.search(r"([\d.]+)  at the peak", printed)[1]) < 80
    )


def test_the_skypilot_task_and_with_it_the_script(tmp_path):
    (tmp_path / "skyrl-train/.venv/bin").mkdir(parents=True)
    (tmp_path / "skyrl-train/.venv/bin/activate").write_text(f"PATH={Path(sys.executable).parent}:$PATH")
    for name, target in (("examples", PACKAGE / "examples"), ("data", "../data"), ("Qwen", "../Qwen")):
        (tmp_path / "skyrl-train" / name).symlink_to(target)
    script = (
        yaml.safe_load((EXAMPLES / "skypilot.yaml").read_text())["run"].rstrip() + " trainer.gpu_memory_gb=80 --dry-run"
    )
    printed = subprocess.check_output(["bash", "-ec", script], env={**os.environ, "REMOTE": "s3://a/b"}, text=True)
    check(printed, 4, 1.54)
    assert 'remote_ckpt_path = "s3://a/b"' in printed
