"""LoRA over a frozen base that is small: in bfloat16, in NF4, or stored quantized."""

import asyncio
import json
from pathlib import Path

import learner_cases as cases
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiers import slow_except
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from skyrl_gym.rollout import SamplingParams
from skyrl_train import train
from skyrl_train.entrypoints.export import export_checkpoint
from skyrl_train.error import ConfigError, ModelError
from skyrl_train.models.source import open_model
from skyrl_train.setup.engines import build_native_engine
from skyrl_train.setup.learners import build_plain

LORA, NF4 = "trainer.policy.model.lora.rank=4", "trainer.policy.model.quantization=nf4"
VARIETY = f"environment.env_class={Path(__file__).parents[1] / 'envs.py'}:Variety"
IDS = [1, *range(3, 20)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), "qwen3", hidden_size=64, intermediate_size=128)


def in_4_bits(folder):
    """The reference: transformers' own QLoRA base."""
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # on some processors it would round to bfloat16
    return model


def logprobs(model):
    return tiny.stock_logprobs(model, IDS, range(1, len(IDS)))


@pytest.mark.parametrize(
    "case", slow_except(["as it loads", "stored so", "gpt2", "qwen3_5_text"], "as it loads", "stored so")
)
def test_nf4_trains_resumes_and_exports_what_peft_computes(configure, folder, family_model, tmp_path, case):
    stored, folder = case == "stored so", folder if " " in case else family_model(case)
    if stored:
        in_4_bits(folder).save_pretrained(tmp_path / "small")
        tiny.tokenizer().save_pretrained(tmp_path / "small")
    settings = [f"trainer.policy.model.path={tmp_path / 'small' if stored else folder}", LORA, VARIETY]
    settings += ["trainer.algorithm.use_kl_loss=true", *([] if stored else [NF4])]
    train(configure(*settings, "trainer.max_training_steps=1"))
    lines = train(configure(*settings, "trainer.max_training_steps=2")).metrics
    assert lines[-2]["policy/ref_kl"] < 1e-6 < lines[-1]["policy/ref_kl"] and lines[-1]["policy/logprob_gap_max"] < 1e-4

    export_checkpoint(tmp_path / "run", tmp_path / "adapter", adapter=True, base_model=None)
    expected = logprobs(peft.PeftModel.from_pretrained(in_4_bits(folder), tmp_path / "adapter"))
    torch.testing.assert_close(logprobs(tiny.stock(tmp_path / "run/export")), expected, rtol=0, atol=1e-4)
    assert (expected - logprobs(in_4_bits(folder))).abs().max() > 0.01


@pytest.mark.parametrize(("setting", "dtype"), [("trainer.dtype=bfloat16", torch.bfloat16), (NF4, torch.uint8)])
def test_the_sampler_computes_with_the_learners_own_frozen_weights(folder, setting, dtype):
    context = cases.context_of(folder, LORA, setting)
    learner = build_plain(context, "policy")
    engine = build_native_engine(context, learner)
    asyncio.run(engine.update_weights(learner.trained_weights(), 0))
    ours, theirs = (dict(model.named_parameters()) for model in (learner.model, engine._decoder.model.model))
    for name, weight in ours.items():
        assert (weight.data_ptr() == theirs[name].data_ptr()) == ("lora_" not in name)
    assert ours["model.layers.0.mlp.up_proj.base_layer.weight"].dtype == dtype

    sample = asyncio.run(engine.sample(IDS, SamplingParams(max_tokens=3)))  # one row, which has a kernel of its own
    path = cases.TokenSequence(IDS + sample.ids, range(len(IDS), len(IDS) + len(sample.ids)))
    [scores] = learner.forward([cases.Example([path], torch.zeros(len(sample.ids)))], 1.0).scores
    assert sample.logprobs == pytest.approx(scores.tolist(), abs=0.05 if dtype == torch.bfloat16 else 1e-4)


def test_a_reference_stays_in_the_compute_type(folder):
    reference = build_plain(cases.context_of(folder, "trainer.dtype=bfloat16"), "ref")
    assert {weight.dtype for weight in reference.model.parameters() if weight.dim() > 1} == {torch.bfloat16}


def test_an_fp8_model_is_dequantized_once(configure, folder, tmp_path):
    small, expected, tensors = tmp_path / "fp8", tiny.stock(folder), load_file(f"{folder}/model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        blocks = tensors[name].unflatten(0, (-1, 32)).unflatten(2, (-1, 32))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).flatten(2).flatten(0, 1)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
        expected.get_parameter(name).data = (tensors[name].float().view_as(blocks) * scales).view_as(tensors[name])
    expected.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    expected.config.save_pretrained(small)
    save_file(tensors, small / "model.safetensors", {"format": "pt"})
    tiny.tokenizer().save_pretrained(small)
    plain = open_model(str(small)).weights_path
    torch.testing.assert_close(logprobs(tiny.stock(plain)), logprobs(expected), rtol=0, atol=0.03)  # it is bfloat16

    lines = train(configure(f"trainer.policy.model.path={small}", LORA, VARIETY)).metrics
    assert lines[-1]["policy/grad_norm"] > 0 and len([*(tmp_path / "assets").rglob("config.json")]) == 1
    assert "quantization_config" not in json.loads((tmp_path / "run/export/config.json").read_text())


def test_an_mxfp4_model_is_dequantized(family_model, tmp_path):
    """gpt-oss as it is released: each expert's weights are four bits, with a power of two for each 32."""
    source, values = Path(family_model("gpt_oss")), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors, expected = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        tensors[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8)
        expected[name] = torch.cat([values, -values])[codes.long()].flatten(2).mT / 32
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    tiny.tokenizer().save_pretrained(tmp_path)
    found = tiny.stock(open_model(str(tmp_path)).weights_path).state_dict()
    assert expected and all(found[name].equal(weight) for name, weight in expected.items())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([NF4], "only an adapter can be trained; set trainer.policy.model.lora.rank"),
        ([NF4, LORA, "trainer.strategy=megatron"], "megatron cannot shard quantized weights"),
    ],
)
def test_what_cannot_work_is_refused(configure, settings, message):
    with pytest.raises(ConfigError, match=message):
        train(configure(*settings))


def test_a_method_that_cannot_be_trained_through_is_named(tmp_path):
    tiny.config(quantization_config={"quant_method": "awq"}).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="quantized by awq.*quantization=nf4"):
        open_model(str(tmp_path))
