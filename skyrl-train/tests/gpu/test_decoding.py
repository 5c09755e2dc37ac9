"""The native engine's decode step on a GPU: its graphs, its kernel, its grouped experts, and what it costs."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pretend_cuda
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from skyrl_gym.rollout import SamplingParams
from skyrl_train.inference_engines.native import experts, fused, gpu_attention, graphs
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.inference_engines.native.kv_cache import KVCache, kv_bytes_per_token
from skyrl_train.inference_engines.native.sampling import draw
from skyrl_train.inference_engines.native.scheduler import Span, Step
from skyrl_train.models.loading import build_policy

pytestmark = pytest.mark.gpu
aten, CUDA = torch.ops.aten, torch.device("cuda")
PROMPTS = [[*range(3, 33)]] * 2 + [[*range(3, 20), 40], [7], [5, 9, 6]]


def model_of(architecture, seed=0, **changes):
    torch.manual_seed(seed)
    return build_policy(tiny.config(architecture, **changes), torch.device("cpu"))


def engine_for(model, dtype=torch.float32, **options):
    return NativeEngine(model.config, tiny.tokenizer().decode, kv_tokens=500, device=CUDA, dtype=dtype, **options)


def gap_to_stock(engine, model):
    """Replies end at different times, so steps have 5, 4, ... 1 rows, and most are padded."""

    async def sample():
        await engine.update_weights(model.state_dict(), 0)
        asked = (engine.sample(ids, SamplingParams(max_tokens=4 + 2 * n, seed=n)) for n, ids in enumerate(PROMPTS))
        return await asyncio.gather(*asked)

    engine._between_steps, gaps = asyncio.Lock(), []
    for prompt, reply in zip(PROMPTS, asyncio.run(sample()), strict=True):
        ids = prompt + reply.ids
        gaps.append(torch.tensor(reply.logprobs) - tiny.stock_logprobs(model, ids, range(len(prompt), len(ids))))
    return torch.cat(gaps).abs().mean().item()


@pytest.fixture
def replays(monkeypatch):
    counted, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: counted.append(replay(self)))
    return counted


@pytest.mark.parametrize(
    ("architecture", "changes", "decoder"),
    [("qwen3", {}, "fused"), ("gemma2", {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 2.0}, "paged")],
)
def test_every_decode_step_is_replayed_and_follows_new_weights(replays, architecture, changes, decoder):
    first, second = (model_of(architecture, seed, **changes) for seed in (0, 1))
    for model in (first, second):
        model.set_attn_implementation("eager")
    engine = engine_for(first)
    assert engine.decoding.name == decoder
    assert gap_to_stock(engine, first) < 1e-5 and gap_to_stock(engine, second) < 1e-5
    assert len(replays) == 2 * 11


def test_grouped_experts_are_replayed_and_read_back(replays):
    if not experts.groups_on_device(CUDA, torch.bfloat16):
        pytest.skip("this GPU has no grouped kernel")
    engine = engine_for(model := model_of("qwen3_moe"), torch.bfloat16)
    assert gap_to_stock(engine, model) < 0.02 and len(replays) == 11
    held = dict(engine._decoder.weights())["model.layers.1.mlp.experts.3.up_proj.weight"]
    assert torch.equal(held.cpu(), model.model.layers[1].mlp.experts.gate_up_proj[3, 16:].bfloat16())


def test_a_step_that_waits_for_the_host_is_never_captured(replays, caplog):
    assert gap_to_stock(engine_for(model := model_of("qwen3_moe")), model) < 1e-5
    assert not replays and caplog.text.count("the step waits for the host, in aten.bincount") == 1


def test_a_graph_that_has_a_steps_numbers_fixed_in_it_gives_way(monkeypatch, caplog):
    forward = fused.FusedDecoder._forward
    shifted = lambda self, step, *given: forward(self, step, *given) + len(step.decodes[0].slots)  # noqa: E731
    engine = engine_for(model := model_of("llama"))
    monkeypatch.setattr(fused.FusedDecoder, "_forward", shifted)
    assert gap_to_stock(engine, model) < 1e-5 and caplog.text.count("a replay differs from the plain step") == 1


def test_a_wrong_kernel_gives_way(monkeypatch, caplog, request):
    attend = gpu_attention.attend_in_parts
    monkeypatch.setattr(gpu_attention, "attend_in_parts", lambda *given: attend(*given[:-2], 101, 0.0))
    monkeypatch.setattr(experts, "all_experts", lambda gate_up, down, activation, x, routes, shares: x)
    for proof in (gpu_attention.kernel_works, experts.grouping_works):
        proof.cache_clear()
        request.addfinalizer(proof.cache_clear)
    assert gap_to_stock(engine_for(model := model_of("qwen3_moe"), torch.bfloat16), model) < 0.02
    assert "each step copies its KV: it differs" in caplog.text
    assert ("the experts run one by one" in caplog.text) == experts.groups_on_device(CUDA, torch.bfloat16)


def test_the_kernel_gives_the_definitions_values():
    """On the pretend device, Triton's interpreter runs it."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if pretend_cuda.is_on():
        variables |= {"TRITON_INTERPRET": "1", "LD_PRELOAD": ""}
    script = [sys.executable, Path(__file__).parents[1] / "decode_kernel_cases.py"]
    done = subprocess.run(script, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "4 cases agree" in done.stdout, done.stderr


class Cost(TorchDispatchMode):
    """The bytes that each operator reads and writes, and the times that the host waits."""

    moved = waits = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten" and operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            with self:
                return operator.decompose(*args, **kwargs or {})
        result = operator(*args, **kwargs or {})
        given, made = ([one for one in tree_leaves(part) if isinstance(one, torch.Tensor)] for part in (args, result))
        read, written = (sum(one.nbytes for one in part if one.is_cuda) for part in (given, made))
        is_upload = written and any(one.is_cpu and one.dim() for one in given)
        if is_upload:
            self.waits += not (kwargs or {}).get("non_blocking", args[-1] is True)
        elif read and graphs._needs_host(operator, args, given + made):
            self.waits += 1
        if operator in (aten.index.Tensor, aten.index_select.default, aten.gather.default):
            read = written
        elif operator is aten.index_copy_.default:
            read = written = args[3].nbytes
        elif operator.name() == "skyrl::attend_in_parts":  # every sequence's KV once, shared or not
            read += len(args[2]) * args[1][0].nbytes - args[1].nbytes
        self.moved += 0 if operator.is_view or operator is aten._unsafe_view.default else read + written
        return result


SIZES = {
    "1.7B": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
}


@pytest.mark.parametrize(("size", "rows", "length"), [("1.7B", 8, 550), ("1.7B", 256, 550), ("8B", 32, 3150)])
def test_a_step_moves_little_more_than_the_weights_and_the_kv_and_waits_once(size, rows, length):
    if not pretend_cuda.is_on():
        pytest.skip("it counts on tensors that have no numbers")
    config = tiny.config("qwen3", num_key_value_heads=8, head_dim=128, vocab_size=151936, **SIZES[size])
    model, cache = build_policy(config, torch.device("meta")), KVCache(rows * length, CUDA, torch.bfloat16)
    cache.like = torch.empty(0, dtype=torch.bfloat16, device="meta").to(CUDA)
    decoder = fused.FusedDecoder(config, cache)
    decoder.load({name: weight.to(CUDA) for name, weight in model.state_dict().items()})
    step = Step(decodes=[Span([1], 2 + np.arange(row * length, (row + 1) * length)) for row in range(rows)])
    costs = []
    for replays in (True, True, False):  # the first proves and captures; a replay's operators are the plain step's
        decoder.runner.replays &= replays
        with Cost() as cost:
            draw(decoder(step), range(rows), [SamplingParams(max_tokens=1)] * rows, [0.5] * rows)
        costs.append(cost)
        assert decoder.runner.replays == replays
    weights = 2 * (sum(each.numel() for each in model.parameters()) - model.lm_head.weight.numel())  # one table is read
    least = weights + kv_bytes_per_token(config, torch.bfloat16) * rows * length
    print(f"{size}, {rows} x {length}: {costs[2].moved / 1e9:.1f} GB moved for {least / 1e9:.1f}")
    assert least < costs[2].moved <= 1.3 * least and costs[1].waits == costs[2].waits == 1
