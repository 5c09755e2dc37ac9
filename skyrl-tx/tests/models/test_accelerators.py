"""What an accelerator would run, checked without one. benchmarks/device.py has the checks that need one."""

import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from models.test_models import logits_of
from sampling.test_sampler import group_of, run, tokens_of
from tx.layers.attention_kernels import CUDNN, PLAIN, Kernel, checked
from tx.models.architecture import open_model
from tx.models.decoder import Places
from tx.models.devices import Devices
from tx.models.loading import load_model
from tx.models.slots import Slots
from tx.sampling import sampler
from tx.sampling.cache import Cache
from tx.sampling.choice import Rules
from tx.sampling.params import SampleParams
from tx.settings import ComputeSettings

ROWS = 8


def with_kernel(folder, kernel, monkeypatch, **settings):
    monkeypatch.setattr(Devices, "attention_kernel", lambda *_: kernel)
    return load_model(open_model(str(folder)), ComputeSettings(**settings))


@pytest.fixture
def for_cuda(monkeypatch):
    """Lets JAX trace and lower a program for CUDA, cuDNN's attention too. Nothing can run it."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)
    return lambda function, *arguments: jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))


def decoding(model, **params):
    """The arguments of a step with two adapters and the base model."""
    slots = Slots(model, [tiny.trained_adapter(model.architecture, 4, seed) for seed in (0, 1)])
    zeros = np.zeros(32, np.int32)
    empty = Places(zeros[None], zeros[None], slots.scales)
    cache = jax.eval_shape(lambda: Cache(model.prefill(model.embed(zeros), slots.layers, empty)[1], ROWS, 64).layers)
    rules = Rules.of([SampleParams(max_tokens=1, seed=0, **params)] * ROWS, np.zeros((ROWS, 2), np.float32))
    places = Places(zeros[:ROWS], zeros[:ROWS], slots.scales)
    return model, [*slots.layers, slots.head], cache, zeros[:ROWS], places, zeros[:ROWS], rules


def calls_of(text):
    return set(re.findall(r'custom_call @"?([\w$.]+)', text)) - {"Sharding", "mhlo.topk"}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_the_decode_step_for_cuda_never_waits_for_the_host(family, folder_of, for_cuda, monkeypatch):
    model = with_kernel(folder_of(family), CUDNN, monkeypatch, dtype="bfloat16")
    text = for_cuda(sampler.decode_step, *decoding(model, record_stability_info=True)).as_text()
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv|while|case)", text)
    assert calls_of(text) == {"__cudnn$fmhaSoftmax"} and "ragged_dot" in text

    text = for_cuda(sampler.decode_step, *decoding(model, top_k=5, top_p=0.9)).as_text()
    assert "callback" not in text and text.count("stablehlo.while") == 2  # the 30 rounds of top-k, and of top-p


def test_the_backward_pass_for_cuda_is_fused_and_ragged(folder_of, for_cuda, monkeypatch):
    model = with_kernel(folder_of("qwen3_moe"), CUDNN, monkeypatch, dtype="bfloat16")
    slots, zeros = Slots(model, [tiny.trained_adapter(model.architecture, 4)] * 2), np.zeros((2, 64), np.int32)

    def loss(lora):
        return model.run(model.embed(zeros), lora, Places(zeros, zeros, slots.scales)).sum()

    text = for_cuda(jax.grad(loss), slots.layers).as_text()
    assert not re.search(r"callback|stablehlo\.(while|case)", text) and "ragged_dot" in text
    assert calls_of(text) == {"__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"}


def test_what_a_step_sends_to_the_host_does_not_grow_with_the_vocabulary(llama, tmp_path, monkeypatch):
    config = tiny.CONFIGS["llama"]()
    config.vocab_size = 4000
    fetched, device_get = [], jax.device_get

    def counting(arrays):
        fetched[-1] += sum(each.nbytes for each in jax.tree.leaves(arrays))
        return device_get(arrays)

    monkeypatch.setattr(jax, "device_get", counting)
    for folder in (llama, tiny.save_model(tmp_path, config)):
        fetched.append(0)
        run(load_model(open_model(str(folder)), ComputeSettings()), group := group_of([1, 2], top_p=0.9))
        assert len(tokens_of(group)[0]) == 8
    assert fetched == [8 * (4 + 4)] * 2  # an id and a logprob for each token


def test_the_fused_path_gives_the_logits_and_samples_of_transformers(folder_of, monkeypatch):
    """It is the code that calls cuDNN, with JAX's own implementation of that call."""
    folder, rows = folder_of("qwen3_5"), tiny.sequences(64, 64)
    model, stock = with_kernel(folder, Kernel("xla"), monkeypatch), tiny.stock(folder)
    np.testing.assert_allclose(logits_of(model, rows), stock(torch.tensor(rows)).logits.detach(), atol=1e-4, rtol=0)
    run(model, group := group_of(rows[0][:11], temperature=0, num_samples=2))
    expected = stock.generate(torch.tensor([rows[0][:11]]), max_new_tokens=8, eos_token_id=None)
    assert tokens_of(group) == [expected[0, 11:].tolist()] * 2


def test_a_kernel_is_used_only_if_it_passes_its_check(monkeypatch, caplog):
    caplog.set_level(logging.WARNING)
    assert checked(Kernel("xla"), 4, 2, 16, jnp.bfloat16) == Kernel("xla") and not caplog.text
    assert checked(CUDNN, 4, 2, 16, jnp.bfloat16) == PLAIN and "cannot run" in caplog.text

    attend = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *qkv, mask=None, **rest: attend(*qkv, **rest))
    assert checked(Kernel("xla", block=256), 4, 2, 8, jnp.bfloat16) == PLAIN and "differs from" in caplog.text
