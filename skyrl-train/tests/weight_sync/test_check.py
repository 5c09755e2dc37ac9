"""An engine that does not hold what it was sent stops the run, in bfloat16 too, where the logprob gap cannot tell."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
from servers import native_server, policy_on

from skyrl_train import train
from skyrl_train.entrypoints.preflight import run_preflight
from skyrl_train.error import Error, TrainingError
from skyrl_train.inference_engines.native.decoders import choose_decoding
from skyrl_train.inference_engines.native.fused import FusedDecoder
from skyrl_train.inference_engines.native.paged import PagedDecoder
from skyrl_train.models.loading import read_config
from skyrl_train.weight_sync.check import Held, SyncCheck

VARIETY = f"environment.env_class={Path(__file__).parents[1] / 'envs.py'}:Variety"  # every step has a gradient
BFLOAT16 = ["trainer.dtype=bfloat16", "trainer.policy.optimizer_config.lr=1e-6", VARIETY]


@pytest.fixture
def keeps_old_weights(monkeypatch):
    """From when it is called, each engine loads again what it was first given, and reports success."""
    first = {}

    def keep():
        for kind in (FusedDecoder, PagedDecoder):

            def load_the_first(decoder, weights, load=kind.load):
                load(decoder, first.setdefault(decoder, {name: weights[name].clone() for name in weights}))

            monkeypatch.setattr(kind, "load", load_the_first)

    return keep


@pytest.mark.parametrize("more", [[], ["trainer.policy.model.lora.rank=2"], ["trainer.max_staleness=1"]], ids=str)
def test_a_run_stops_and_says_so(configure, keeps_old_weights, tmp_path, more):
    keeps_old_weights()
    with pytest.raises(TrainingError, match="after the sync of version 1, the engine kept its old weights"):
        train(configure(*BFLOAT16, *more))
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["step"] == 1
    assert (tmp_path / "run/checkpoints/global_step_1").is_dir()


def test_without_the_check_nothing_would_show(configure, keeps_old_weights, caplog):
    keeps_old_weights()
    assert train(configure(*BFLOAT16, "generator.weight_sync_check=false")).step == 3 and "differ" not in caplog.text


def test_preflight_finds_it(configure, keeps_old_weights, capsys):
    keeps_old_weights()
    with pytest.raises(Error, match="preflight failed: sleep and wake"):
        run_preflight(configure(*BFLOAT16))
    assert "kept its old weights" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["disk", "delta", "broadcast", "adapter"])
async def test_a_server_is_found_out_by_each_method(tiny_model, tmp_path, keeps_old_weights, method):
    keeps_old_weights()
    settings = [
        f"generator.weight_sync_backend={method}",
        f"trainer.policy.model.lora.rank={2 * (method == 'adapter')}",
    ]
    with (
        contextlib.closing(native_server(tiny_model("qwen3_moe"), "trainer.dtype=bfloat16")) as server,
        policy_on([server], tiny_model("qwen3_moe"), tmp_path, "trainer.dtype=bfloat16", *settings) as policy,
    ):
        await policy.publish(0, scale=0)
        with pytest.raises(TrainingError, match=f"version 1, the engine at {server.url} (kept|holds)"):
            await policy.publish(1)


@pytest.mark.parametrize("name", ["model.layers.1.mlp.experts.down_proj", "model.norm.weight", "lm_head.weight"])
def test_one_wrong_number_is_found_at_the_first_sync(configure, tiny_model, monkeypatch, name):
    def load(decoder, weights, load=FusedDecoder.load):
        wrong = weights[name].detach().clone()
        wrong.view(-1)[-1] *= 1.01
        load(decoder, {**weights, name: wrong})

    choose_decoding(read_config(tiny_model("qwen3_moe")))  # or the probe would find the fault, and avoid it
    monkeypatch.setattr(FusedDecoder, "load", load)
    with pytest.raises(TrainingError, match=r"version 0, the engine holds other weights .* of 1 of"):
        train(configure(*BFLOAT16, f"trainer.policy.model.path={tiny_model('qwen3_moe')}"))


def test_it_goes_on_until_the_weights_have_changed_and_no_longer(configure, monkeypatch):
    versions, verify = [], SyncCheck.verify
    monkeypatch.setattr(SyncCheck, "verify", lambda *given: versions.append(given[2]) or verify(*given))
    steps, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: steps.append(0) or len(steps) > 1 and step(self))
    train(configure("trainer.max_training_steps=4"))
    assert versions == [0, 1, 2]


OURS = ["l.q_proj.weight", "l.k_proj.weight", "l.o_proj.weight", "l.experts.0.up_proj.weight", "l.norm.weight"]
THEIRS = {"l.qkv_proj.weight": "x", "l.o_proj.weight": "aa", "l.experts.routed.w13_weight": "y", "l.norm.weight": "z"}


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({}, None),
        ({"l.qkv_proj.weight": "x"}, "kept its old weights.*qkv_proj"),
        ({"l.experts.routed.w13_weight": "y"}, "kept its old weights.*w13_weight"),
        ({"l.o_proj.weight": "cc"}, "holds other weights.*o_proj"),
    ],
)
def test_an_engine_with_a_layout_and_a_hash_of_its_own(change, problem):
    check = SyncCheck()
    check.verify("it", 0, dict.fromkeys(OURS, "aaaa"), Held(THEIRS, like_ours=False))
    right = THEIRS | {"l.qkv_proj.weight": "X", "l.o_proj.weight": "bb", "l.experts.routed.w13_weight": "Y"}
    with pytest.raises(TrainingError, match=problem) if problem else contextlib.nullcontext():
        check.verify("it", 1, dict.fromkeys(OURS, "bbbb"), Held(right | change, like_ours=False))
    assert check.due(["it"]) == (["it"] if problem else [])


def test_an_engine_without_digests_is_named_once(caplog):
    (check := SyncCheck()).verify("it", 0, dict.fromkeys(OURS, "aaaa"), Held({}, like_ours=False))
    assert "it gives no digests" in caplog.text and check.due(["it"]) == []
    check.forget(keep=[])
    assert check.due(["it"]) == ["it"]
