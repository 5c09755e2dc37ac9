"""The real commands on a GPU, in bfloat16, on a dense model and an MoE. Stock transformers reads the exports."""

import functools
import gc
import importlib
import json
import shutil
from pathlib import Path

import families
import pretend_cuda
import pytest
import tiny
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file
from typer.testing import CliRunner

from skyrl_train.entrypoints.cli import app
from skyrl_train.models.loading import import_bitsandbytes

pytestmark = pytest.mark.gpu

ENVS = Path(__file__).parents[1] / "envs.py"
OLDER = Version(transformers.__version__) < Version("5.27")  # than the locked one, so never in CI
PPO_WITH_KL = "trainer.algorithm={preset: ppo, use_kl_loss: true, kl_loss_coef: 0.1}"
LORA = ["trainer.policy.model.lora.rank=4", "trainer.critic.model.lora.rank=4"]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda architecture: tiny.save(tmp_path_factory.mktemp("model"), architecture, head_dim=16))


@pytest.fixture(params=["qwen3", "qwen3_moe"])
def model(request, model_of):
    return model_of(request.param)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(*words):
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def train(command, model, rows, steps, *overrides):
    """With the device and the number type left to the defaults. Returns each step's metrics."""
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = ["data.train_data=rows.jsonl", f"trainer.policy.model.path={model}", "trainer.output_dir=run"]
    settings += ["trainer.train_batch_size=2", "trainer.policy.optimizer_config.lr=1e-2"]
    gc.collect()  # or an earlier test's tensors would count now, and be gone when this run makes its own
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    invoke(command, *settings, f"trainer.max_training_steps={steps}", *overrides)
    assert torch.cuda.max_memory_allocated() > before
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [*range(1, steps + 1)]
    return lines


def rl(model, steps, *overrides):
    settings = [f"environment.env_class={ENVS}:Variety", "generator.sampling_params.max_generate_length=4"]
    rows = [{"prompt": f"say {index}", "row": index} for index in range(6)]
    return train("rl", model, rows, steps, *settings, "generator.kv_cache_tokens=4096", *overrides)


def assert_trained(lines, model, *roles):
    assert all(0 < line[f"{role}/grad_norm"] < torch.inf for line in lines for role in ("policy", *roles))
    ids = [1, *range(3, 12)]
    before, after = (tiny.stock_logprobs(families.stock(each), ids, range(1, 10)) for each in (model, "run/export"))
    assert 1e-3 < (after - before).abs().max() < 20


@pytest.mark.parametrize("lora", [[], LORA], ids=["full", "lora"])
def test_rl_with_a_kl_term_and_a_critic_then_a_resume_and_an_export(model, lora):
    first = rl(model, 2, PPO_WITH_KL, *lora)
    lines = rl(model, 3, PPO_WITH_KL, *lora)
    assert lines[:2] == first and lines[2]["policy/ref_kl"] > 1e-3  # a run that began anew would be at its reference
    assert all(1e-5 < line["policy/logprob_gap"] < 0.05 for line in lines)  # bfloat16's, and not float32's
    assert_trained(lines, model, "critic")
    invoke("export", "run", "exported")
    torch.testing.assert_close(load_file("exported/model.safetensors"), load_file("run/export/model.safetensors"))


def test_rl_with_truncated_sampling_and_gradient_checkpointing(model_of):
    sampling = "generator.sampling_params={temperature: 0.8, top_k: 20, top_p: 0.9}"
    lines = rl(
        model_of("qwen3_moe"),
        2,
        sampling,
        "trainer.gradient_checkpointing=true",
        "trainer.policy.moe_aux_loss_coef=0.1",
    )
    assert_trained(lines, model_of("qwen3_moe"))


def test_asynchronous_rl(model_of):
    assert_trained(rl(model_of("qwen3"), 2, "trainer.max_staleness=1"), model_of("qwen3"))


@pytest.mark.parametrize("model_type", families.NAMED)
def test_each_family_over_two_turns(tmp_path, model_type):
    """With LoRA. One of each way trains every weight too."""
    if OLDER and model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this GPU's machine has a transformers from before this family")
    model, turns = families.save(tmp_path / "model", model_type), f"environment.env_class={ENVS}:Twice"
    settings = [turns, "generator.n_samples_per_prompt=2", "generator.sampling_params.max_generate_length=2"]
    for lora in [families.lora(model_type), *([[]] if model_type in ("gpt_oss", "qwen3_5_moe_text") else [])]:
        shutil.rmtree("run", ignore_errors=True)
        [line] = rl(model, 1, *settings, *lora)
        assert line["policy/logprob_gap"] < 0.1
        assert_trained([line], model)


@pytest.mark.parametrize("tower", [False, True], ids=["frozen", "trained"])
def test_pictures_in_prompts_and_observations(tmp_path, tower):
    if OLDER:
        pytest.skip("pictures need a newer transformers than this GPU's machine has")
    if not pretend_cuda.is_on():
        pytest.importorskip("torchvision", reason="this GPU's machine has no torchvision")
    import seeing

    model = seeing.save(tmp_path / "model", "qwen3_vl")
    for at in range(2):
        seeing.picture(at, (16, 16)).save(f"{at}.png")
    settings = [f"environment={{env_class: '{ENVS}:Slides', skyrl_gym: {{Slides: {{folder: {tmp_path}}}}}}}"]
    settings += [
        "generator={n_samples_per_prompt: 2, kv_cache_tokens: 4096, sampling_params: {max_generate_length: 2}}"
    ]
    rows = [{"prompt": "say", "image": f"{at}.png", "row": at} for at in range(2)]
    [line] = train("rl", model, rows, 1, *settings, f"trainer.vision.train_tower={tower}")
    assert line["episodes/Slides/scored"] == 4 and line["policy/logprob_gap"] < 0.05
    assert_trained([line], model)


def test_lora_over_an_nf4_base(tmp_path, monkeypatch):
    if not import_bitsandbytes():
        assert OLDER or not pretend_cuda.is_on(), "CI must have bitsandbytes"
        pytest.skip("this GPU's machine has no bitsandbytes")
    if pretend_cuda.is_on():
        importlib.import_module("pretend_cuda.four_bits").install(monkeypatch)
    model = tiny.save(tmp_path / "model", "qwen3", hidden_size=64, intermediate_size=128)
    lines = rl(model, 2, LORA[0], "trainer.policy.model.quantization=nf4")
    assert all(line["policy/logprob_gap"] < 0.05 for line in lines)
    assert_trained(lines, model)


def test_sft(model):
    messages = [{"role": "user", "content": "say a"}, {"role": "assistant", "content": "aaaa"}]
    lines = train("sft", model, [{"messages": messages}] * 2, 3)
    assert lines[-1]["policy/loss"] < lines[0]["policy/loss"]
    assert_trained(lines, model)


def test_dpo(model):
    lines = train("dpo", model, [{"prompt": "say a", "chosen": "aaaa", "rejected": "bbb"}] * 2, 3)
    assert lines[-1]["policy/loss"] < lines[0]["policy/loss"] == pytest.approx(0.693, abs=0.01)
    assert_trained(lines, model)


def test_the_reward_rises(model_of):
    lines = rl(model_of("qwen3"), 16, f"environment.env_class={ENVS}:Letter", "generator.n_samples_per_prompt=16")
    rewards = [line["reward/avg_raw_reward"] for line in lines]
    print(f"\nreward: {rewards[0]:.2f} to {rewards[-1]:.2f} in {len(lines)} steps")
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.3


@pytest.mark.parametrize("exact", [False, True])
def test_distillation_with_replayed_sets_and_routes(model_of, exact):
    settings = [f"trainer.teacher.model={model_of('qwen3')}", "generator.enable_return_routed_experts=true"]
    settings += [f"trainer.algorithm={{enable_sample_support_replay: true, opd: {{exact_kl: {exact}}}}}"]
    lines = rl(model_of("qwen3_moe"), 2, *settings, "generator.sampling_params.top_p=0.8")
    assert_trained(lines, model_of("qwen3_moe"))
    assert all(line["opd/reverse_kl"] > 0.05 and line["policy/logprob_gap"] < 0.02 for line in lines)
