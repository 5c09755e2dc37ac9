import peft
import pytest
import tiny
import torch

from skyrl_gym.rollout import SamplingParams
from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import LoraConfig, OptimizerConfig
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.torch_learner import TorchLearner, WithoutAdapter
from skyrl_train.models.loading import load_policy
from skyrl_train.models.lora import add_adapter
from skyrl_train.packing import TokenSequence

CPU, IDS, TARGETS = torch.device("cpu"), [5, 6, 7, 8, 9], [2, 3, 4]
EXAMPLES, OBJECTIVE = [Example([TokenSequence(IDS, TARGETS)], torch.ones(3))], Objective(
    "cross_entropy", "token_mean", AlgorithmConfig()
)


def learner_of(folder, checkpointing=False):
    model = load_policy(folder, CPU)
    adapter = add_adapter(model, LoraConfig(rank=4, alpha=12), seed=0)
    return TorchLearner(model, OptimizerConfig(), Execution(gradient_checkpointing=checkpointing), adapter)


def step(learner):
    learner.forward_backward(EXAMPLES, OBJECTIVE)
    learner.optim_step(0.01)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_both_exports_and_the_gradient_equal_pefts(tiny_model, tmp_path, architecture, checkpointing):
    learner, base = learner_of(tiny_model(architecture), checkpointing), tiny.stock(tiny_model(architecture))
    step(learner)
    learner.export(tmp_path / "merged")
    learner.export_adapter(tmp_path / "adapter")
    before = tiny.stock_logprobs(base, IDS, TARGETS)
    torch.testing.assert_close(WithoutAdapter(learner).forward(EXAMPLES, 1.0).scores[0], before)

    [ours] = learner.forward_backward(EXAMPLES, OBJECTIVE).scores
    adapted, merged = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True), tiny.stock(
        tmp_path / "merged"
    )
    assert ours.sum() > before.sum() + 1
    torch.testing.assert_close(tiny.stock_logprobs(merged, IDS, TARGETS), ours)
    torch.testing.assert_close(theirs := tiny.stock_logprobs(adapted, IDS, TARGETS), ours)
    (-theirs.mean()).backward()
    gradients = [
        {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        for model in (learner.adapter, adapted)
    ]
    torch.testing.assert_close(*gradients)
    assert all("lora_" in name for name in gradients[0])
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == (architecture == "llama")


async def test_after_only_the_adapter_changed_the_engine_equals_the_learner(tiny_model):
    learner = learner_of(tiny_model())
    engine = NativeEngine(learner.model.config, tiny.tokenizer().decode, kv_tokens=100, device=CPU)
    samples = []
    for version in range(2):
        await engine.update_weights(learner.weights(), version)
        samples.append(await engine.sample(IDS * 5, SamplingParams(max_tokens=3, seed=0)))
        [expected] = learner.forward(
            [Example([TokenSequence(IDS * 5 + samples[-1].ids, [25, 26, 27])], torch.ones(3))], 1.0
        ).scores
        assert samples[-1].logprobs == pytest.approx(expected.tolist(), abs=1e-5)
        step(learner)
    assert samples[0].logprobs != pytest.approx(samples[1].logprobs, abs=1e-2)
