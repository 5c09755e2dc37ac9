"""Models wide enough for the compiled kernels, against stock transformers; and what happens without the kernels."""

import asyncio
import logging

import pytest
import tiny
import torch

from skyrl_gym.rollout import SamplingParams
from skyrl_train import train
from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import LoraConfig, OptimizerConfig
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.kernels import layer, operations, proof
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models import matmul
from skyrl_train.models.kept_products import KeptProducts, bytes_per_token
from skyrl_train.models.loading import load_policy
from skyrl_train.models.lora import add_adapter
from skyrl_train.packing import TokenSequence
from skyrl_train.setup import run
from skyrl_train.weight_sync.memory import MemorySync

CPU = torch.device("cpu")
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "vocab_size": 64}
MODELS = {
    "llama": WIDE | {"attention_bias": True, "mlp_bias": True},
    "qwen3": WIDE,
    "qwen3_moe": WIDE,
    "mistral": WIDE | {"sliding_window": 8},  # on transformers' layers
}
PROMPTS = [*[[*range(3, 40)]] * 3, [*range(3, 20), 41], [7]]
TEMPERATURE, ENTROPY = 0.8, 0.1


@pytest.fixture
def called(monkeypatch):
    """The names of the kernels that ran, after their own proof."""
    assert proof.kernels_work()
    names, call = set(), operations.call
    for module in (operations, layer):
        monkeypatch.setattr(module, "call", lambda name, *rest: names.add(name) or call(name, *rest))
    return names


@pytest.fixture
def prove_again():
    proof.kernels_work.cache_clear()
    yield
    proof.kernels_work.cache_clear()


class Pair:
    """A learner, and an engine that keeps the products of `room` tokens for it."""

    def __init__(self, folder, room=1000, lora=0, budget=1000, **execution):
        self.stock, model = tiny.stock(folder), load_policy(folder, CPU)
        adapter = add_adapter(model, LoraConfig(rank=lora), seed=0) if lora else None
        self.learner = TorchLearner(model, OptimizerConfig(), Execution(budget, **execution), adapter)
        self.engine = NativeEngine(
            model.config,
            tiny.tokenizer().decode,
            kv_tokens=1000,
            device=CPU,
            base=model if lora else None,
            dtype=execution.get("dtype", torch.float32),
        )
        if "dtype" not in execution:
            self.kept = self.learner.kept = KeptProducts(model, room * bytes_per_token(model))
            self.engine.keep_products(self.kept)
        self.weights = self.learner.trained_weights() if lora else self.learner.weights()

    async def sample(self, prompts=PROMPTS):
        await self.engine.update_weights(self.weights, 0)
        params = [
            SamplingParams(max_tokens=9 + seed, seed=seed, temperature=TEMPERATURE) for seed in range(len(prompts))
        ]
        replies = await asyncio.gather(*map(self.engine.sample, prompts, params))
        self.sampled = torch.tensor([logprob for reply in replies for logprob in reply.logprobs])
        self.paths = [
            TokenSequence(ids + reply.ids, range(len(ids), len(ids + reply.ids)))
            for ids, reply in zip(prompts, replies, strict=True)
        ]

    def learn(self):
        """The learner's logprobs and gradient."""
        examples = [Example([path], torch.ones(len(path.targets))) for path in self.paths]
        objective = Objective("regular", "token_mean", AlgorithmConfig(), TEMPERATURE, entropy_coef=ENTROPY)
        result = self.learner.forward_backward(examples, objective)
        return torch.cat(result.scores), gradient_of(self.learner.model)

    def assert_learns_as_stock(self, within=1e-5):
        logprobs, entropies = [], []
        for path in self.paths:
            ids = torch.tensor(path.ids)
            every = (self.stock(ids[None]).logits[0, path.targets[0] - 1 : -1] / TEMPERATURE).log_softmax(-1)
            logprobs.append(every.gather(1, ids[path.targets[0] :, None])[:, 0])
            entropies.append(-(every.exp() * every).sum(-1))
        (-torch.cat(logprobs) - ENTROPY * torch.cat(entropies)).mean().backward()
        scores, gradient = self.learn()
        torch.testing.assert_close(scores, torch.cat(logprobs).detach(), rtol=0, atol=within)
        assert (gradient - gradient_of(self.stock)).norm() < within * gradient.norm()
        return (scores - self.sampled).abs().max()


def gradient_of(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


@pytest.fixture
def wide(tmp_path):
    return lambda architecture="llama": tiny.save(tmp_path, architecture, **MODELS[architecture])


@pytest.mark.parametrize("architecture", MODELS)
async def test_three_passes_give_the_stock_logprobs_and_gradient(wide, called, architecture):
    await (pair := Pair(wide(architecture))).sample()
    assert pair.assert_learns_as_stock() < 1e-5
    assert {"decode_attention", "softmax", "rms_norm_backward"} <= called
    assert (
        {"thin_product"} if architecture == "mistral" else {"project", "finish", "tree_attention_backward"}
    ) <= called
    skipped = 0 if architecture == "mistral" else 4 * 36  # a prompt skips the end of the fused decoder's last layer
    assert pair.kept.computed <= skipped and pair.kept.reused > 500


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
@pytest.mark.parametrize(
    "options", [{"room": 0}, {"room": 20}, {"room": 60}, {"budget": 50}, {"gradient_checkpointing": True}]
)
async def test_the_learner_computes_what_was_not_kept(wide, architecture, options):
    await (pair := Pair(wide(architecture), **options)).sample()
    assert pair.assert_learns_as_stock() < 1e-5
    assert bool(pair.kept.reused) == (options != {"room": 0})
    assert pair.kept.reused <= 14 * options.get("room", 1000)


async def test_a_later_turn_finds_the_products_of_the_earlier_ones(wide):
    await (pair := Pair(wide("mistral"))).sample(PROMPTS[:1])
    second = await pair.engine.sample(
        ids := [*pair.paths[0].ids, 8, 9], SamplingParams(max_tokens=5, temperature=TEMPERATURE)
    )
    pair.paths = [TokenSequence(ids + second.ids, range(len(ids), len(ids) + 5))]
    pair.sampled = torch.tensor(second.logprobs)
    assert pair.assert_learns_as_stock() < 1e-5
    assert (pair.kept.reused, pair.kept.computed) == (14 * (len(ids) + 4), 0)


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
async def test_greedy_replies_take_no_room(wide, architecture):
    pair = Pair(wide(architecture))
    await pair.engine.update_weights(pair.weights, 0)
    await pair.engine.sample(PROMPTS[0], SamplingParams(max_tokens=5, temperature=0))
    assert not any(table.any() for table in pair.kept.products.values())
    ids = [*PROMPTS[0], 8, 9]  # whose start is in the KV cache, and has no products
    reply = await pair.engine.sample(ids, SamplingParams(max_tokens=5, temperature=TEMPERATURE))
    pair.paths = [TokenSequence(ids + reply.ids, range(len(ids), len(ids) + 5))]
    pair.sampled = torch.tensor(reply.logprobs)
    assert pair.assert_learns_as_stock() < 1e-5
    assert pair.kept.reused and pair.kept.computed


async def test_lora_reuses_the_frozen_weights_products(wide):
    results = []
    for room in (0, 1000):
        await (pair := Pair(wide(), room, lora=4)).sample()
        results.append(pair.learn())
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)
    assert pair.kept.reused and not pair.kept.computed


@pytest.mark.parametrize("name", ["layers.0.self_attn.v_proj", "layers.1.mlp.down_proj", "layers.0.input_layernorm"])
async def test_a_sampler_with_a_wrong_weight_shows_in_the_gap_and_not_in_the_gradient(wide, name):
    pair = Pair(wide())
    pair.weights = {**pair.weights}
    pair.weights[f"model.{name}.weight"] = pair.weights[f"model.{name}.weight"] * 1.05
    await pair.sample()
    assert pair.assert_learns_as_stock() > 1e-2


async def test_a_sampler_with_wrong_attention_shows_in_the_gap_and_not_in_the_gradient(wide, monkeypatch):
    pair, attend = Pair(wide()), operations.decode_attention
    monkeypatch.setattr(operations, "decode_attention", lambda query, *rest: attend(1.2 * query, *rest))
    await pair.sample()
    assert pair.assert_learns_as_stock() > 1e-2


async def test_nothing_is_reused_after_the_weights_change(wide):
    await (pair := Pair(wide())).sample()
    pair.learn()
    pair.learner.optim_step(1e-9)  # too little for the check to see
    before = pair.kept.reused
    pair.learn()
    assert pair.kept.reused == before


async def test_a_cache_in_bfloat16_is_read_in_place(wide, called):
    model = tiny.stock(wide("qwen3"))
    engine = NativeEngine(model.config, tiny.tokenizer().decode, kv_tokens=1000, device=CPU, dtype=torch.bfloat16)
    await engine.update_weights(model.state_dict(), 0)
    called.clear()
    reply = await engine.sample(PROMPTS[0], SamplingParams(max_tokens=8, seed=0))
    expected = tiny.stock_logprobs(model, PROMPTS[0] + reply.ids, range(37, 45))
    torch.testing.assert_close(torch.tensor(reply.logprobs), expected, rtol=0, atol=0.05)
    assert "decode_attention" in called
    assert {"project", "finish"} <= set(called) or torch.cpu.get_capabilities().get("amx_bf16")


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
async def test_bfloat16_stays_close_to_stock_float32(wide, called, monkeypatch, architecture):
    monkeypatch.setattr(matmul, "ADDED_ROWS", 40)  # so that the wider gradients are added in parts
    await (pair := Pair(wide(architecture), dtype=torch.bfloat16)).sample()
    called.clear()
    assert 1e-4 < pair.assert_learns_as_stock(within=0.05) < 0.1
    assert "tree_attention_backward" in called
    assert ("swiglu_backward" in called) == (architecture == "qwen3")  # the Llama's MLP has a bias


async def test_a_wide_gradient_is_added_in_parts(wide, monkeypatch):
    monkeypatch.setattr(matmul, "ADDED_ROWS", 40)
    monkeypatch.setattr(matmul, "_AVX512", True)  # where float32 goes through oneDNN
    await (pair := Pair(wide(), budget=60)).sample()
    assert pair.assert_learns_as_stock() < 1e-5


async def test_a_sync_reads_each_weight_once(wide):
    """Reading one may merge an adapter into it, or gather it from the ranks."""
    pair = Pair(wide())
    await MemorySync(pair.learner, pair.engine).publish(0)
    metrics = await MemorySync(pair.learner, pair.engine).publish(1)
    assert metrics["sync/bytes"] == sum(each.nbytes for each in pair.stock.state_dict().values())


@pytest.mark.parametrize("fault", ["switched off", "not built", "wrong"])
async def test_the_plain_path_takes_over(wide, monkeypatch, caplog, prove_again, tmp_path, fault):
    said = {"switched off": "", "not built": "install skyrl-train again", "wrong": "swiglu differs"}[fault]
    if fault == "switched off":
        monkeypatch.setenv(proof.SWITCH, "0")
    elif fault == "not built":
        monkeypatch.setattr(proof, "library_path", lambda variant: tmp_path / "none.so")
    else:
        monkeypatch.setattr(operations, "swiglu", lambda gate, up: gate * up)
    assert not proof.kernels_work()
    monkeypatch.setattr(operations, "library", None)
    await (pair := Pair(wide())).sample()
    assert pair.assert_learns_as_stock() < 1e-5 and pair.kept.reused
    assert said in caplog.text and caplog.text.count("kernels are not used") == bool(said)


def test_packed_bfloat16_is_right_or_gives_way(monkeypatch, caplog):
    """oneDNN refuses bfloat16 on some processors, and so tries the notice there."""
    monkeypatch.setattr(matmul, "takes", lambda *tensors, **options: False)
    monkeypatch.setattr(matmul, "has_bfloat16", lambda: True)
    monkeypatch.setattr(matmul, "_packs_bfloat16", matmul._packs_bfloat16.__wrapped__)
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((5, 64), (96, 64), (96,)))
    packed = matmul.PackedLinear(weight, bias)
    torch.testing.assert_close(packed(x).float(), x.float() @ weight.float().T + bias, rtol=0.02, atol=0.1)
    assert torch.equal(packed.unpacked()["weight"], weight)
    assert packed.weight.is_mkldnn != ("not packed for oneDNN" in caplog.text)


@pytest.mark.parametrize(
    "settings, has_bfloat16, reuses, told",
    [
        ([], True, True, 1),
        (["trainer.kept_products_gb=0"], False, False, 0),
        (["trainer.dtype=float32"], True, True, 0),
    ],
)
def test_a_run_keeps_products_and_is_told_of_bfloat16(
    configure, monkeypatch, caplog, settings, has_bfloat16, reuses, told
):
    served, serving = [], KeptProducts.serving
    monkeypatch.setattr(KeptProducts, "serving", lambda kept, tree: served.append(kept) or serving(kept, tree))
    monkeypatch.setattr(run, "has_bfloat16", lambda: has_bfloat16)
    with caplog.at_level(logging.INFO):
        lines = train(configure(*settings)).metrics
    assert max(line.get("policy/logprob_gap_max", 0) for line in lines) < 1e-5
    assert any(kept.reused > kept.computed for kept in served) == reuses
    assert caplog.text.count("trainer.dtype=bfloat16") == told
