"""The MoE's load-balancing loss, against transformers' own on every sequence with nothing shared."""

import functools

import pytest
import tiny
import torch
import trees
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import ConfigError
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models.loading import load_policy

CPU = torch.device("cpu")
policy, stock = functools.cache(load_policy), functools.cache(tiny.stock)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("moe"), "qwen3_moe", num_hidden_layers=3)


@settings(max_examples=15)
@given(paths=trees.paths(), budget=st.integers(1, 40))
def test_a_shared_node_counts_once_for_each_use_at_any_budget(folder, paths, budget):
    model = stock(folder)
    model.zero_grad()
    inputs = [torch.tensor([path.ids[: path.targets[-1]]]) for path in paths]
    by_layer = zip(*(model.model(ids, output_router_logits=True).router_logits for ids in inputs), strict=True)
    expected = 0.3 * torch.stack([load_balancing_loss_func((torch.cat(logits),), 4, 2) for logits in by_layer]).mean()
    expected.backward()

    learner = TorchLearner(policy(folder, CPU), OptimizerConfig(), Execution(budget), moe_aux_loss_coef=0.3)
    examples = [Example([path], torch.zeros(len(path.targets))) for path in paths]
    result = learner.forward_backward(examples, Objective("regular", "token_mean", AlgorithmConfig()))
    assert result.loss == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = (
        torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in each.parameters()])
        for each in (learner.model, model)
    )
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_a_dense_model_refuses_it(tiny_model):
    with pytest.raises(ConfigError, match="moe_aux_loss_coef .* no experts"):
        TorchLearner(policy(tiny_model(), CPU), OptimizerConfig(), Execution(), moe_aux_loss_coef=0.1)
