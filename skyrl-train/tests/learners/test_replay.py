"""The learner replays the sets that tokens were drawn from, and an MoE's routes."""

import asyncio
from dataclasses import replace

import learner_cases as cases
import numpy as np
import pytest
import tiny
import torch
from tiers import slow_except
from transformers import TopKLogitsWarper, TopPLogitsWarper

from skyrl_gym.rollout import SamplingParams
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.inference_engines.traces import Traces, joined
from skyrl_train.learners.base import Example
from skyrl_train.models import head
from skyrl_train.models.routes import no_routes, recording
from skyrl_train.packing import Support, TokenSequence, pack

STEM = [*range(3, 40)]
PROMPTS = [STEM, STEM, STEM[:20] + [40, 41], [7], STEM + STEM]
MIXTURES = ["qwen3_moe", "gpt_oss", "deepseek_v3", "glm4_moe", "mixtral", "qwen3_5_moe_text"]


async def sampled(learner, traces, dtype=torch.float32, kv_tokens=2000, **params):
    """Examples of replies to `PROMPTS`, and then of a second turn on each."""
    engine = NativeEngine(
        learner.model.config, str, kv_tokens=kv_tokens, device=torch.device("cpu"), dtype=dtype, traces=traces
    )
    await engine.update_weights(learner.weights(), 0)
    prompts, examples = PROMPTS, []
    for _ in range(2):
        asked = [SamplingParams(max_tokens=10, temperature=0.8, seed=seed, **params) for seed in range(len(prompts))]
        for prompt, reply in zip(prompts, await asyncio.gather(*map(engine.sample, prompts, asked)), strict=True):
            ids = prompt + reply.ids
            path = TokenSequence(ids, range(len(prompt), len(ids)), reply.support, reply.routes)
            examples.append(Example([path], torch.ones(10), torch.tensor(reply.logprobs)))
        prompts = [[*example.paths[0].ids, 9, 9] for example in examples]
    return examples


def gap(learner, examples, **changes):
    examples = [replace(each, paths=[replace(each.paths[0], **changes)]) for each in examples]
    scores = torch.cat(learner.forward(examples, 0.8).scores)
    return (scores - torch.cat([each.sampler_logprobs for each in examples])).abs().mean().item()


def gradient(learner, examples):
    learner.forward_backward(examples, cases.REGULAR)
    found = torch.cat([parameter.grad.flatten() for parameter in learner.model.parameters()])
    learner.optim_step(0)
    return found


def changed(examples, change):
    return [replace(each, paths=[replace(path, **change(path)) for path in each.paths]) for each in examples]


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "mamba"])
async def test_under_truncation_the_ratio_is_one_and_the_sets_are_transformers(family_model, family):
    learner = cases.make(family_model(family))
    examples = await sampled(learner, Traces(support=True), top_k=9, top_p=0.8)
    assert gap(learner, examples) < 1e-4 < 0.1 < gap(learner, examples, support=None)
    [path] = examples[0].paths
    logits = tiny.stock(family_model(family))(torch.tensor([path.ids])).logits[0, -11:-1] / 0.8
    kept = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(9)(None, logits))
    assert [*map(sorted, path.support.sets())] == [row.isfinite().nonzero()[:, 0].tolist() for row in kept]


def test_with_the_whole_vocabulary_it_is_the_plain_loss(tiny_model):
    learner, whole = cases.make(tiny_model()), range(len(tiny.TOKENS))
    replayed = changed(cases.batch(), lambda path: {"support": Support.of([whole] * len(path.targets))})
    torch.testing.assert_close(gradient(learner, replayed), gradient(learner, cases.batch()))


@pytest.mark.parametrize("own_logits", [False, True])
def test_nothing_outside_the_set_gets_a_gradient_and_the_expected_score_is_zero(own_logits, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 24)  # two rows
    torch.manual_seed(0)
    members, hidden, weight = [2, 7, 5], torch.randn(1, 4), torch.randn(12, 4)
    leaf = (hidden @ weight.T if own_logits else weight).requires_grad_()
    edges = head.Edges(torch.zeros(3, dtype=torch.int64), torch.tensor(members), 0.7, support=Support.of([members] * 3))

    def slopes(weights):
        inputs = (leaf, None) if own_logits else (hidden, leaf)
        loss = head.score_with_loss(*inputs, edges, lambda logprobs, _, at: (weights[at] * logprobs).sum())[0]
        return torch.autograd.grad(loss, leaf)[0].reshape(12, -1)

    assert slopes(torch.tensor([1.0, 0, 0])).any(1).nonzero()[:, 0].tolist() == sorted(members)
    chances = ((hidden @ weight.T)[0, members] / 0.7).softmax(-1).detach()
    assert slopes(chances).abs().max() < 1e-6


@pytest.mark.parametrize("family", slow_except(MIXTURES, "qwen3_moe", "gpt_oss"))
async def test_replaying_the_learners_own_routes_changes_nothing_and_a_shift_is_caught(family_model, family):
    folder = family_model(family)
    learner, recomputing = cases.make(folder), cases.make(folder, "trainer.gradient_checkpointing=true")
    examples = await sampled(learner, Traces(routes=True), kv_tokens=160)  # so few that requests must give way
    stock = tiny.stock(family_model(family))
    for [path] in (example.paths for example in examples):
        with recording(stock, routes := no_routes(stock.config, ids := torch.tensor([path.ids[:-1]]))):
            stock(ids, use_cache=False)
        known = path.routes >= 0  # our fused decoder leaves out the last layer's experts for a prompt's tokens
        assert np.array_equal(np.sort(path.routes)[known], np.sort(routes)[known])
        assert known[:, :-1].sum() == (routes[:, :-1] >= 0).sum() and known[-10:].sum() == (routes[-10:] >= 0).sum()
    free = gradient(learner, changed(examples, lambda path: {"routes": None}))
    assert (gradient(learner, examples) - free).norm() < 1e-4 * free.norm()
    shifted = changed(examples, lambda path: {"routes": np.roll(path.routes, 1, 0)})
    assert gap(learner, shifted) > 100 * gap(learner, examples)
    forced = gradient(learner, shifted)
    assert (gradient(recomputing, shifted) - forced).norm() < 1e-4 * forced.norm()


async def test_a_reply_that_was_streamed_or_joined_from_parts_is_replayed(tiny_model):
    learner, parts = cases.make(tiny_model("qwen3_moe")), []
    traces, asked = Traces(support=True, routes=True), SamplingParams(max_tokens=5, temperature=0.8, top_k=9, seed=0)
    engine = NativeEngine(learner.model.config, str, kv_tokens=200, device=torch.device("cpu"), traces=traces)
    await engine.update_weights(learner.weights(), 0)
    first = await engine.sample_in_parts(STEM, asked, parts.append)
    assert [part.ids for part in parts] == [[token] for token in first.ids]
    reply = joined(first, await engine.sample(STEM + first.ids, asked))
    path = TokenSequence(STEM + reply.ids, range(len(STEM), len(STEM) + 10), reply.support, reply.routes)
    assert len(reply.routes) == len(path.ids) - 1
    assert gap(learner, [Example([path], torch.ones(10), torch.tensor(reply.logprobs))]) < 1e-4


async def test_the_router_still_learns(tiny_model):
    learner = cases.make(tiny_model("qwen3_moe"))
    examples = await sampled(learner, Traces(routes=True))
    learner.forward_backward(changed(examples, lambda path: {"routes": np.roll(path.routes, 1, 0)}), cases.REGULAR)
    assert learner.model.model.layers[1].mlp.gate.weight.grad.any(1).all()


async def test_in_bfloat16_replay_narrows_the_gap(tmp_path):
    sizes = {"num_experts": 32, "num_hidden_layers": 6, "moe_intermediate_size": 64, "initializer_range": 0.2}
    learner = cases.make(tiny.save(tmp_path, "qwen3_moe", **sizes), "trainer.dtype=bfloat16")
    examples = await sampled(learner, Traces(routes=True), torch.bfloat16)
    assert gap(learner, examples) < 0.7 * gap(learner, examples, routes=None)


def test_a_shared_node_takes_one_of_its_routes_and_the_others_are_counted():
    routes = np.array([[[0, 1]], [[2, 3]], [[0, 2]]], np.int16)
    other = np.array([[[1, 0]], [[1, 3]], [[3, 1]]], np.int16)
    [tree] = pack([TokenSequence([5, 6, 7, 9], [3], routes=routes), TokenSequence([5, 6, 8, 9], [3], routes=other)], 99)
    assert tree.routes[:, 0].tolist() == [[0, 1], [2, 3], [0, 2], [3, 1]] and tree.route_conflicts == 1
