"""Tree-packed logprobs and gradients against stock transformers on each sequence alone."""

import functools
import platform

import psutil
import pytest
import tiny
import torch
import trees
from hypothesis import given, settings
from hypothesis import strategies as st

from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models import head, matmul
from skyrl_train.models.loading import load_policy
from skyrl_train.packing import TokenSequence

CPU = torch.device("cpu")
policy, stock = functools.cache(load_policy), functools.cache(tiny.stock)
GROUP = [
    TokenSequence([5, 6, 7, 8, *reply], range(4, 4 + len(reply)))
    for reply in ([9, 10, 2], [9, 11], [12, 13, 14, 2], [9])
]


def relative_error(ours, theirs):
    return ((ours.cpu() - theirs).norm() / theirs.norm()).item()


def assert_equals_stock(folder, paths, budget, *, device=CPU, temperature=0.7, tolerance=1e-5, **options):
    random = torch.Generator().manual_seed(0)
    advantages = [torch.randn(len(path.targets), generator=random) for path in paths]
    reference = stock(folder)
    reference.zero_grad()
    expected = torch.cat([tiny.stock_logprobs(reference, path.ids, path.targets, temperature) for path in paths])
    (-expected * torch.cat(advantages)).mean().backward()

    learner = TorchLearner(policy(folder, device), OptimizerConfig(), Execution(budget, **options))
    examples = [Example([path], each, torch.zeros_like(each)) for path, each in zip(paths, advantages, strict=True)]
    trained = learner.forward_backward(examples, Objective("regular", "token_mean", AlgorithmConfig(), temperature))
    for result in (trained, learner.forward(examples, temperature)):
        torch.testing.assert_close(torch.cat(result.scores), expected.detach(), rtol=tolerance, atol=0)
    ours, theirs = (
        torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])
        for model in (learner.model, reference)
    )
    assert relative_error(ours, theirs) < tolerance


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@given(paths=trees.paths(), budget=st.integers(1, 40))
def test_random_trees_at_random_budgets(tiny_model, device, architecture, paths, budget):
    assert_equals_stock(tiny_model(architecture), paths, budget, device=device)


@settings(max_examples=5)
@given(paths=trees.paths(most=5))
def test_every_budget_from_one_token_up(tiny_model, paths):
    for budget in range(1, sum(len(path.ids) for path in paths) + 1):
        assert_equals_stock(tiny_model(), paths, budget)


def test_runs_longer_than_the_attention_kernels_blocks(tmp_path):
    ids = torch.randint(3, 40, (4, 700), generator=torch.Generator().manual_seed(0)).tolist()
    paths = [
        TokenSequence(ids[0][:600] + own[:length], range(590, 600 + length))
        for own, length in zip(ids, (700, 3, 90), strict=False)
    ]
    assert_equals_stock(tiny.save(tmp_path, max_position_embeddings=2048), paths, 4096)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_activation_checkpointing(tmp_path, architecture):
    folder = tiny.save(tmp_path, architecture)
    calls = []
    policy(folder, CPU).model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    assert_equals_stock(folder, GROUP, 100, gradient_checkpointing=True)
    assert len(calls) == 3  # forward, again for the backward pass, and the pass without a gradient


@pytest.mark.parametrize("budget, passes", [(None, 3), (4000, 2)])
def test_a_very_long_sequence_is_recomputed_unless_the_budget_holds_it(tmp_path, budget, passes):
    folder, calls = tiny.save(tmp_path, max_position_embeddings=4096, num_hidden_layers=1), []
    policy(folder, CPU).model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    assert_equals_stock(folder, [TokenSequence([5, 6, 7, 8] * 800, range(3190, 3200))], budget, tolerance=1e-4)
    assert len(calls) == passes


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's heap")
@pytest.mark.parametrize(("repeats", "gives_back"), [(800, True), (10, False)])
def test_a_very_long_sequence_gives_the_heaps_holes_back(tmp_path, repeats, gives_back):
    folder = tiny.save(tmp_path, max_position_embeddings=4096, num_hidden_layers=1)
    model, process, pinned, resident = policy(folder, CPU).model, psutil.Process(), [], []

    def leave_holes(*_):
        if not resident:
            pieces, piece_bytes, goal = [], 50_000, 1.4 * process.memory_info().rss
            while process.memory_info().rss < goal:
                pieces.append(b"x" * piece_bytes)  # too small for a mapping of its own
            pinned.extend([*pieces[::50], pieces[-1]])
            pieces.clear()
            resident.append(process.memory_info().rss)

    model.embed_tokens.register_forward_hook(leave_holes)
    model.layers[0].input_layernorm.register_forward_hook(lambda *_: resident.append(process.memory_info().rss))
    ids = [5, 6, 7, 8] * repeats
    assert_equals_stock(folder, [TokenSequence(ids, range(len(ids) - 10, len(ids)))], None, tolerance=1e-4)
    assert (resident[1] < 0.9 * resident[0]) == gives_back


@pytest.mark.parametrize("avx512", [False, True])
def test_a_head_of_many_chunks_on_either_processors_kernels(tiny_model, monkeypatch, avx512):
    monkeypatch.setattr(matmul, "_AVX512", avx512)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 2 * len(tiny.TOKENS))
    assert_equals_stock(tiny_model("qwen2"), GROUP, 100)


def test_the_plain_kernels_of_other_hardware(tiny_model, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_equals_stock(tiny_model("qwen2"), GROUP, 100, attention="plain")


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_bfloat16_is_close(tiny_model, device, architecture):
    assert_equals_stock(tiny_model(architecture), GROUP, 100, device=device, dtype=torch.bfloat16, tolerance=0.05)


def test_a_path_is_blind_to_what_it_is_packed_with(tiny_model):
    learner = TorchLearner(policy(tiny_model(), CPU), OptimizerConfig(), Execution(100))

    def last_logprobs(*sequences):
        examples = [Example([TokenSequence(ids, [1, 2])], torch.ones(2), torch.zeros(2)) for ids in sequences]
        return learner.forward(examples, 1.0).scores[-1]

    for other in ([5, 6, 7], [8, 8, 8], [9, 5, 5]):
        torch.testing.assert_close(last_logprobs(other, [9, 10, 11]), last_logprobs([9, 10, 11]), rtol=0, atol=1e-5)
