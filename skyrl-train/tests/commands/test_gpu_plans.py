"""Planning a run for GPUs on a machine without any, at the shapes of real models."""

import json
import re
import sys

import pytest
import tiny
import torch
from typer.testing import CliRunner

from skyrl_train import load_config, train
from skyrl_train.entrypoints.cli import app
from skyrl_train.error import ConfigError
from skyrl_train.setup import context, engines
from skyrl_train.setup.engine_commands import engine_command
from skyrl_train.setup.memory_check import fit_on_gpus
from skyrl_train.setup.plan import plan_episodes
from skyrl_train.setup.run import plan_run

H100 = 85.5e9
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
MODELS = {"1.7B": ((2048, 6144, 28, 16, True), 1.72e9), "8B": ((4096, 12288, 36, 32, False), 8.19e9)}
EIGHT = ["trainer.placement.policy_num_gpus_per_node=8", "generator.num_inference_engines=8"]


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def settings(model, *more, gb=H100 / 1e9):
        shape = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
        tiny.config("qwen3", **shape, **dict(zip(SIZES, MODELS[model][0], strict=True))).save_pretrained(model)
        tiny.tokenizer().save_pretrained(model)
        task = ["data.train_data=generated:smallest_number:train", "environment.env_class=smallest_number"]
        return [*task, f"trainer.policy.model.path={model}", f"trainer.gpu_memory_gb={json.dumps(gb)}", *more]

    return settings


def dry_run(*words):
    return CliRunner().invoke(app, ["rl", "--dry-run", *words], catch_exceptions=False)


def fitted(*words):
    plan = plan_episodes("rl", load_config(words))
    return fit_on_gpus(plan, plan_run(plan)[0])


def option(planned, flag):
    words = engine_command(planned, "key", "disk", sleeps=True).words
    return float(words[words.index(flag) + 1])


def test_a_plan_that_does_not_fit_fails_with_advice_that_works(settings):
    small = settings("1.7B", gb=24)
    refused = dry_run(*small)
    assert refused.exit_code == 1 and "at the peak" in refused.output and "on a GPU of 24.0 GB" in refused.output
    remedies = re.search(r"It would fit with (.*?)\. Otherwise", refused.output)[1].split(", or with ")
    for remedy in remedies:
        assert "# it fits on GPUs of 24 GB" in dry_run(*small, *remedy.split()).output
    assert "trainer.policy.model.lora.rank=32" in remedies
    assert dry_run(*small, "trainer.check_memory=false").exit_code == 0


@pytest.mark.parametrize("backend", ["native", "sglang", "vllm"])
def test_it_needs_neither_a_gpu_nor_the_engine_nor_a_size(settings, backend):
    planned = dry_run(*settings("1.7B", "trainer.device=cuda", f"generator.backend={backend}", gb=None))
    assert planned.exit_code == 0 and " on cuda" in planned.output and "set trainer.gpu_memory_gb" in planned.output


@pytest.mark.parametrize(("model", "ranks", "placement"), [("1.7B", 1, []), ("8B", 8, EIGHT)])
@pytest.mark.parametrize("reference", [False, True])
def test_a_colocated_engine_leaves_room_for_the_optimizer_at_the_defaults(settings, model, ranks, placement, reference):
    """By each engine's own rule for its share. At 0.8, neither would wake after the first step."""
    words = settings(model, *placement, f"trainer.algorithm.use_kl_loss={reference}")
    weights = MODELS[model][1] / ranks
    at_start = weights * (8 + reference * (4 if ranks == 1 else 2))
    free_later = H100 - at_start - 8 * weights
    vllm = option(fitted(*words, "generator.backend=vllm"), "--gpu-memory-utilization") * H100
    sglang = option(fitted(*words, "generator.backend=sglang"), "--mem-fraction-static") * (H100 - at_start)
    assert 0.7 * free_later < vllm < free_later - 4e9 and 0.65 * free_later < sglang < free_later - 10e9


def test_a_share_is_only_ever_cut_and_the_user_can_overrule_that(settings):
    words = settings("1.7B", "generator.backend=vllm")
    assert option(fitted(*words, "generator.gpu_memory_utilization=0.3"), "--gpu-memory-utilization") == 0.3
    assert option(fitted(*words, "trainer.check_memory=false"), "--gpu-memory-utilization") == 0.8
    assert option(fitted(*words, "trainer.max_staleness=1"), "--gpu-memory-utilization") == 0.8  # on its own GPU
    with pytest.raises(ConfigError, match=r"raise generator.gpu_memory_utilization to 0.1\d"):
        fitted(*words, "generator.gpu_memory_utilization=0.05")


def test_what_is_unset_shrinks_to_fit_and_what_is_set_does_not(settings):
    words = settings("8B", "trainer.policy.model.lora.rank=32")
    assert fitted(*words).execution.token_budget == 6144
    small = fitted(*words, "trainer.gpu_memory_gb=32")
    assert small.execution.gradient_checkpointing and 10_000 < small.kv_tokens < 100_000
    for key in ("trainer.max_tokens_per_micro_batch=16384", "generator.kv_cache_tokens=600000"):
        with pytest.raises(ConfigError, match=f"It would fit with .*{key.partition('=')[0]}"):
            fitted(*words, "trainer.gradient_checkpointing=false", key)


@pytest.mark.parametrize(("gb", "more"), [(24, ["trainer.policy.model.quantization=nf4"]), (32, [])], ids=str)
def test_an_8b_model_with_lora_fits_one_card_with_no_other_key(settings, gb, more):
    planned = dry_run(*settings("8B", "trainer.policy.model.lora.rank=32", *more, gb=gb))
    assert planned.exit_code == 0 and f"# it fits on GPUs of {gb} GB" in planned.output


def test_a_run_is_refused_before_it_loads_a_weight(settings, monkeypatch):
    monkeypatch.setattr(context, "choose_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr("skyrl_train.storage.free_bytes", lambda path: 10**12)
    with pytest.raises(ConfigError, match=r"needs about \d+.\d GB on a GPU of 85.5 GB"):
        train(load_config(settings("8B")))


def test_sglang_gets_an_allocator_that_its_memory_saver_takes(settings, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    planned = fitted(*settings("1.7B", "generator.backend=sglang"))
    asleep, awake = (engine_command(planned, "key", "disk", sleeps).environment for sleeps in (True, False))
    assert asleep["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64,expandable_segments:False"
    assert "PYTORCH_CUDA_ALLOC_CONF" not in awake


def test_a_missing_cuda_compiler_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    engines.check_cuda_compiler()
    assert f"there is none in {tmp_path}/bin" in caplog.text
    caplog.clear()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").symlink_to(sys.executable)
    engines.check_cuda_compiler()
    assert not caplog.text


@pytest.mark.parametrize(("colocated", "method"), [(True, "ipc"), (False, "broadcast")])
def test_sglang_in_fp8_gets_its_weights_from_memory_even_in_another_environment(settings, colocated, method):
    given = "generator={backend: sglang, quantization: fp8}", f"generator.engine_python={sys.executable}"
    assert engines.sync_method(fitted(*settings("1.7B", *given)), colocated) == method


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["generator.backend=native"], "neither sglang nor vllm"),
        (["generator.backend=sglang", "generator.weight_sync_backend=disk"], "does not quantize weights that it"),
        (["generator.backend=vllm", "generator.weight_sync_check=false"], "other digests"),
        (["generator.backend=sglang", "trainer.policy.model.path=llama"], "not for llama; use vllm"),
    ],
)
def test_fp8_sampling_that_cannot_work_is_refused(settings, more, words):
    tiny.save("llama")
    refused = dry_run(*settings("1.7B", "generator.quantization=fp8", *more))
    assert refused.exit_code == 1 and words in refused.output
