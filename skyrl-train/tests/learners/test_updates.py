import math

import pytest
import tiny
import torch

from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import CheckpointError
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models.loading import load_policy
from skyrl_train.packing import TokenSequence


def learner_of(folder, budget=100, dtype=torch.float32, **optimizer):
    return TorchLearner(
        load_policy(folder, torch.device("cpu")), OptimizerConfig(**optimizer), Execution(budget, dtype)
    )


def example(ids, targets, advantage):
    return Example(
        [TokenSequence(ids, targets)], torch.full((len(targets),), float(advantage)), torch.zeros(len(targets))
    )


BATCH = [example([5, 6, 7, 8], [2, 3], 1), example([5, 6, 9], [2], -2)]


def step(learner, examples=BATCH, lr=0.01):
    learner.forward_backward(examples, Objective("regular", "token_mean", AlgorithmConfig()))
    return learner.optim_step(lr)


@pytest.mark.parametrize("budget", [1, 100])
@pytest.mark.parametrize(("reduction", "loss"), [("token_mean", 1.0), ("sequence_mean", 2.0)])
def test_one_token_of_loss_four_and_three_of_loss_zero(tiny_model, budget, reduction, loss):
    examples = [example([5, 6], [1], -4), example([7, 8, 9, 10], [1, 2, 3], 0)]
    result = learner_of(tiny_model(), budget).forward_backward(
        examples, Objective("regular", reduction, AlgorithmConfig())
    )
    assert result.loss == pytest.approx(loss)
    assert result.computed == 1  # an episode without advantage needs no pass


def test_steps_equal_stock_adamw_with_clipping(tiny_model):
    learner = learner_of(tiny_model(), weight_decay=0.1, max_grad_norm=0.5, adam_betas=(0.8, 0.9))
    stock = tiny.stock(tiny_model())
    optimizer = torch.optim.AdamW(stock.parameters(), 1e-3, (0.8, 0.9), weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        terms = [
            each.advantages * tiny.stock_logprobs(stock, each.paths[0].ids, each.paths[0].targets) for each in BATCH
        ]
        (-torch.cat(terms).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5).item()
        optimizer.step()
        assert step(learner, lr=1e-3) == pytest.approx(norm, rel=1e-4) and norm > 0.5
    torch.testing.assert_close(dict(learner.weights()), dict(stock.state_dict()), rtol=0, atol=1e-4)


def test_small_updates_add_up_under_bfloat16(tiny_model):
    learner = learner_of(tiny_model(), dtype=torch.bfloat16)
    weight = learner.model.model.norm.weight
    weight.data.fill_(1.0)
    for _ in range(100):
        weight.grad.fill_(0.01)
        learner.optim_step(1e-6)
    assert weight[0].item() == pytest.approx(0.9999, abs=3e-6)


def test_a_gradient_that_is_not_finite_is_not_applied(tiny_model):
    learner = learner_of(tiny_model())
    assert not math.isfinite(step(learner, [example([5, 6], [1], float("inf"))])) and learner.updates == 0
    torch.testing.assert_close(dict(learner.weights()), dict(tiny.stock(tiny_model()).state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_export_reloads_to_the_learners_logprobs(tiny_model, tmp_path, architecture):
    learner = learner_of(tiny_model(architecture))
    step(learner)
    learner.export(tmp_path)
    exported = tiny.stock(tmp_path)
    [logprobs] = learner.forward(BATCH[:1], 1.0).scores
    torch.testing.assert_close(tiny.stock_logprobs(exported, [5, 6, 7, 8], [2, 3]), logprobs)
    assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == (architecture == "llama")
    assert "skyrl" not in (tmp_path / "config.json").read_text().replace(str(tiny_model(architecture)), "")


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_loaded_learner_takes_the_same_next_step(tiny_model, tmp_path, architecture):
    first, second = (learner_of(tiny_model(architecture)) for _ in range(2))
    step(first)
    first.save(tmp_path)
    second.load(tmp_path)
    assert step(first) == step(second)
    torch.testing.assert_close(dict(second.weights()), dict(first.weights()), rtol=0, atol=0)


def test_another_models_checkpoint_is_refused(tiny_model, tmp_path):
    learner_of(tiny_model("qwen3")).save(tmp_path)
    with pytest.raises(CheckpointError, match="another model"):
        learner_of(tiny_model()).load(tmp_path)
