import dataclasses

import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiers import slow_except
from tiny import trainable
from tx.checkpoints.peft_files import peft_files
from tx.error import TxError
from tx.models.adapter import Adapter
from tx.settings import ComputeSettings
from tx.training.learner import Learner
from tx.training.optimizer import adamw_step
from tx.training.packing import lay_out
from tx.training.state import AdamParams, TrainingState

BATCH = tiny.sequences(20, 41, 2, 33)


def run(model, *jobs, **options):
    steps = tiny.finish(Learner(model, ComputeSettings(**options)), *jobs)
    return steps


def alone(model, adapter, batch=BATCH, **options):
    job = tiny.job_of(adapter, batch)
    run(model, job, **options)
    assert job.error is None
    return job


def by_peft_name(model, adapter, tensors):
    files = peft_files(Adapter(adapter.config, tensors), model.architecture, "")
    return safetensors.numpy.load(files["adapter_model.safetensors"])


@pytest.mark.parametrize("family", slow_except(["llama", "qwen3"], "llama"))
def test_three_adamw_steps_match_torch_with_peft(family, model_of, tmp_path):
    model = model_of(family)
    state = TrainingState(tiny.trained_adapter(model.architecture, 4))
    reference = tiny.in_peft(model.architecture, state.adapter, tmp_path)
    # Adam multiplies the rounding of a gradient near zero by rate / eps, so the weights get a wider margin than it.
    optimizer = torch.optim.AdamW(trainable(reference).values(), betas=(0.8, 0.9), eps=1e-4, weight_decay=2.0)
    for rate, clip in [(1e-3, 0), (3e-3, 1.0), (2e-3, 1e6)]:
        loss = -sum(tiny.next_logprobs(reference, each).sum() for each in BATCH)
        loss.backward()
        job = alone(model, state.adapter)
        assert job.total == pytest.approx(loss.item(), rel=1e-5)
        gradients = {name: each.grad for name, each in trainable(reference).items()}
        tiny.assert_close(by_peft_name(model, state.adapter, job.gradient), gradients)
        expected_norm = torch.nn.utils.clip_grad_norm_(trainable(reference).values(), clip or np.inf)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        params = AdamParams(learning_rate=rate, beta1=0.8, beta2=0.9, eps=1e-4, weight_decay=2.0, grad_clip_norm=clip)
        state, norm = adamw_step(dataclasses.replace(state, gradient=job.gradient), params)
        assert norm == pytest.approx(expected_norm.item(), rel=1e-4)
    tiny.assert_close(by_peft_name(model, state.adapter, state.adapter.tensors), trainable(reference), 1e-3)


@pytest.mark.parametrize(
    "mesh", slow_except([{}, dict(tensor_parallel_size=2, data_parallel_size=2)], {}), ids=["one device", "2 x 2"]
)
@pytest.mark.parametrize("family", slow_except(["qwen3_5", "qwen3_5_moe"], "qwen3_5_moe"))
def test_a_hybrids_packed_batch_of_several_adapters_has_pefts_logprobs_and_gradients(family, mesh, model_of, tmp_path):
    model = model_of(family, **mesh)
    adapters = [tiny.trained_adapter(model.architecture, 3 + seed, seed) for seed in (0, 1)]
    # Sequences share rows, begin inside a chunk of the delta rule and cross its ends, and one is a single token.
    batches = [tiny.sequences(20, 2, 101), tiny.sequences(4, 41, 70, seed=1)]
    jobs = [tiny.job_of(adapter, batch) for adapter, batch in zip(adapters, batches, strict=True)]
    assert [len(parts) for parts in run(model, *jobs)] == [2]
    assert lay_out([19, 1, 100, 3, 40, 69], model.devices.copies, 32).rows == 2
    for at, (job, batch) in enumerate(zip(jobs, batches, strict=True)):
        assert job.error is None
        reference = tiny.in_peft(model.architecture, job.adapter, tmp_path / str(at))
        expected = torch.cat([tiny.next_logprobs(reference, each) for each in batch])
        np.testing.assert_allclose(job.logprobs[:, 0], expected.detach(), atol=1e-4)
        (-expected.sum()).backward()
        tiny.assert_close(*tiny.gradient_beside_pefts(model.architecture, job, reference, tmp_path / "gradient"))


def test_the_experts_gradient_is_that_of_their_merged_weights(model_of):
    model = model_of("qwen3_moe")
    adapter = tiny.trained_adapter(model.architecture, 4, train_attn=False, train_unembed=False)
    reference = tiny.stock(model.architecture.folder)
    leaves = {name: torch.tensor(each, requires_grad=True) for name, each in adapter.tensors.items()}
    gate, up, down = (
        adapter.scale * (leaves[f"mlp.experts.{name}_proj.a"] @ leaves[f"mlp.experts.{name}_proj.b"]).mT
        for name in ("gate", "up", "down")
    )
    merged = {}
    for at, layer in enumerate(reference.model.layers):
        experts, prefix = layer.mlp.experts, f"model.layers.{at}.mlp.experts"
        merged[f"{prefix}.gate_up_proj"] = experts.gate_up_proj + torch.cat([gate[at], up[at]], 1)
        merged[f"{prefix}.down_proj"] = experts.down_proj + down[at]

    def call(tokens):
        return torch.func.functional_call(reference, merged, (tokens,))

    (-sum(tiny.next_logprobs(call, each).sum() for each in BATCH)).backward()
    tiny.assert_close(alone(model, adapter).gradient, {name: leaf.grad for name, leaf in leaves.items()})


@pytest.mark.parametrize("family", slow_except(["llama", "qwen3_moe"], "llama"))
def test_a_tenant_is_the_same_alone_and_among_seven_others(family, model_of):
    model = model_of(family)
    targets = [{}, dict(train_mlp=False), dict(train_attn=False, train_mlp=False), dict(train_unembed=False)]
    adapters = [tiny.trained_adapter(model.architecture, 1 + at, at, **targets[at % 4]) for at in range(8)]
    batches = [tiny.sequences(5 + at, 30 - at, seed=at) for at in range(8)]
    together = [tiny.job_of(adapter, batch) for adapter, batch in zip(adapters, batches, strict=True)]
    assert [len(parts) for parts in run(model, *together)] == [8]
    for at in (0, 2, 4):
        single = alone(model, adapters[at], batches[at])
        np.testing.assert_allclose(together[at].logprobs, single.logprobs, atol=1e-4)
        tiny.assert_close(together[at].gradient, single.gradient)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (dict(train_micro_batch_size=1), 4),
        (dict(train_micro_batch_tokens=35), 3),
        (dict(gradient_checkpointing=True), 1),
    ],
)
def test_the_gradient_does_not_depend_on_how_it_is_computed(options, steps, model_of):
    model = model_of("llama")
    adapter = tiny.trained_adapter(model.architecture, 4)
    job = tiny.job_of(adapter, BATCH)
    assert len(run(model, job, **options)) == steps
    tiny.assert_close(job.gradient, alone(model, adapter).gradient, 1e-5)


def test_a_mesh_of_four_gives_the_gradients_of_one_device(model_of):
    family = "llama"  # the hybrids' test has experts on a mesh
    adapters = [tiny.trained_adapter(model_of(family).architecture, 4, seed) for seed in (0, 1)]
    jobs = [tiny.job_of(adapter, BATCH) for adapter in adapters]
    run(model_of(family, tensor_parallel_size=2, data_parallel_size=2), *jobs)
    for job in jobs:
        assert job.error is None
        tiny.assert_close(job.gradient, alone(model_of(family), job.adapter).gradient)


def test_gspo_on_a_sequence_longer_than_a_chunk_a_block_and_the_budget(model_of, tmp_path):
    model, (tokens,) = model_of("llama"), tiny.sequences(700)
    adapter = tiny.trained_adapter(model.architecture, 4)
    reference = tiny.in_peft(model.architecture, adapter, tmp_path)
    p, mask = tiny.next_logprobs(reference, tokens), np.arange(699) >= 100
    q = p.detach().numpy() - 0.1
    (-(p - torch.tensor(q))[mask].mean().exp() * mask.sum()).backward()
    clip = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}
    job = tiny.job_of(adapter, [tokens], "gspo", clip, logprobs=q, advantages=mask, sequence_ratio_mask=mask)
    run(model, job)
    gradients = {name: each.grad for name, each in trainable(reference).items()}
    tiny.assert_close(by_peft_name(model, adapter, job.gradient), gradients)


def test_a_diverged_adapter_fails_only_its_own_job(model_of):
    model, batch = model_of("llama"), tiny.sequences(9, 12)
    good, bad = (tiny.trained_adapter(model.architecture, 4, seed) for seed in (0, 1))
    bad.tensors["self_attn.v_proj.b"][0, 0, 0] = np.nan
    jobs = [tiny.job_of(adapter, batch) for adapter in (bad, good)]
    assert [len(parts) for parts in run(model, *jobs)] == [2]
    assert isinstance(jobs[0].error, TxError) and not jobs[0].gradient
    tiny.assert_close(jobs[1].gradient, alone(model, good, batch).gradient, 1e-6)


def test_a_job_that_fails_in_a_later_micro_batch_keeps_no_gradient(model_of):
    model, weights = model_of("llama"), np.ones(92)
    weights[-1] = 3e38
    job = tiny.job_of(tiny.trained_adapter(model.architecture, 4), BATCH, weights=weights)
    assert len(run(model, job, train_micro_batch_size=1)) == 4
    assert isinstance(job.error, TxError) and not job.gradient


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 900), min_size=1, max_size=20), st.integers(1, 4))
def test_packing_keeps_each_sequence_whole_and_in_order(lengths, copies):
    layout = lay_out(lengths, copies, 576)
    cells = layout.cells(lengths)
    assert (np.diff(cells) > 0).all() and cells[-1] < layout.rows * layout.length and layout.rows % copies == 0
    assert all(
        start % layout.length + size <= layout.length for start, size in zip(layout.starts, lengths, strict=True)
    )
