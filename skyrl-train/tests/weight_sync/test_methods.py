"""Each method, from a real learner to real native servers, against transformers."""

import asyncio
import contextlib
import functools
import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from servers import PATIENCE, PROMPT, SyncedLearner, context_of, native_server, policy_on, until

from skyrl_gym.rollout import SamplingParams
from skyrl_train.error import Error
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.inference_engines.server.weight_routes import WeightRoutes
from skyrl_train.placement.launcher import LocalLauncher
from skyrl_train.weight_sync import publisher

SYNC, LORA = "generator.weight_sync_backend", "trainer.policy.model.lora"
SMALL = "generator.weight_sync_bucket_mb=0.02"
METHODS = {
    "disk": [f"{SYNC}=disk", SMALL],
    "delta": [f"{SYNC}=delta", SMALL],
    "broadcast": [f"{SYNC}=broadcast", SMALL],
    "adapter": [f"{SYNC}=adapter", f"{LORA}.rank=2", f"{LORA}.alpha=5"],
    "merged": [f"{SYNC}=broadcast", f"{LORA}.rank=2"],
}


@pytest.fixture(scope="module")
def server(tiny_model):
    with contextlib.ExitStack() as held:
        yield functools.cache(
            lambda kind, index=0: held.enter_context(contextlib.closing(native_server(tiny_model(kind))))
        )


@pytest.fixture
def pause(monkeypatch):
    """Slows the engines' steps, so that a reply outlasts a sync however busy the machine is."""
    pause, step = SimpleNamespace(value=0, steps=0), NativeEngine._step

    async def slow_step(engine):
        await asyncio.sleep(pause.value)
        await step(engine)
        pause.steps += 1

    monkeypatch.setattr(NativeEngine, "_step", slow_step)
    return pause


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("method", METHODS)
async def test_a_request_started_after_a_sync_uses_its_version(server, tiny_model, tmp_path, method, kind):
    with policy_on([server(kind), server(kind, 1)], tiny_model(kind), tmp_path, *METHODS[method]) as policy:
        for version in (3, 4, 5):
            metrics = await policy.publish(version)
            await asyncio.gather(policy.check(version), policy.check(version, PROMPT[1:]))  # one on each engine
            assert metrics["sync/bytes"] > 0 and metrics["sync/seconds"] > 0
        assert len(policy.router.urls) == 2 and len(list(tmp_path.glob("sync/*"))) <= 1
    assert not (tmp_path / "sync").exists()


@pytest.mark.parametrize("method", ["disk", "delta", "broadcast", "adapter"])
async def test_a_reply_in_flight_goes_on_and_each_token_has_its_version(server, tiny_model, tmp_path, pause, method):
    with policy_on([server("llama")], tiny_model("llama"), tmp_path, *METHODS[method]) as policy:
        await policy.publish(0)
        policy.move(1)
        pause.value = 0.1
        reply = asyncio.ensure_future(policy.router.sample(PROMPT, SamplingParams(max_tokens=480, seed=0)))
        await until(lambda: pause.steps > 1)
        await policy.sync.publish(1)
        pause.value = 0
        await policy.check(1)  # its prompt was cached under the old weights
        sample = await reply
    old = sample.versions.count(0)
    assert 0 < old < 480 and sample.versions == [0] * old + [1] * (480 - old)
    as_old = policy.expected(0, PROMPT, sample.ids) - torch.tensor(sample.logprobs)
    assert as_old[:old].abs().max() < 1e-4 < as_old[old].abs()


async def test_buckets_are_bounded_and_a_tied_head_is_sent_once(server, tiny_model, tmp_path):
    with policy_on([server("llama")], tiny_model("llama"), tmp_path, *METHODS["broadcast"]) as policy:
        answers, send = [], policy.sender
        policy.sender = lambda order: answers.append(send(order)) or answers[-1]
        metrics = await policy.publish(1)
    sizes = [answer["bytes"] for answer in answers if "bucket" in answer]
    assert len(sizes) > 3 and max(sizes) <= 0.02 * 2**20
    assert metrics["sync/bytes"] == sum(parameter.nbytes for parameter in policy.learner.model.parameters())


async def test_the_files_are_the_checkpoint_that_transformers_writes(server, tiny_model, tmp_path):
    """SGLang and vLLM read each expert by itself."""
    with policy_on([server("qwen3_moe")], tiny_model("qwen3_moe"), tmp_path, *METHODS["disk"]) as policy:
        await policy.publish(1)
        sent = {name: tensor for path in tmp_path.glob("sync/*/*") for name, tensor in load_file(path).items()}
    assert "model.layers.1.mlp.experts.3.up_proj.weight" in sent
    torch.testing.assert_close(sent, load_file(tmp_path / "export-1" / "model.safetensors"), atol=0, rtol=0)


async def test_only_colocated_engines_sleep_and_a_sync_wakes_them(server, tiny_model, tmp_path):
    for colocated in (False, True):
        with policy_on(
            [server("llama")], tiny_model("llama"), tmp_path, f"{SYNC}=delta", colocated=colocated
        ) as policy:
            await policy.publish(1)
            await policy.check(1)
            await policy.router.sleep()
            assert server("llama").health()["asleep"] == colocated
            await policy.publish(2)
            await policy.check(2)


@pytest.mark.parametrize(("method", "back_at"), [("disk", 3), ("broadcast", 3), ("delta", 4)])
async def test_an_engine_that_missed_a_sync_is_not_used_until_it_has_whole_weights(
    server, tiny_model, tmp_path, method, back_at
):
    other = native_server(tiny_model("llama"))
    settings = [*METHODS[method], "generator.weight_sync_snapshot_interval=3"]
    with policy_on([other, server("llama")], tiny_model("llama"), tmp_path, *settings) as policy:
        await policy.publish(1)
        other.close()
        await policy.publish(2)
        with contextlib.closing(native_server(tiny_model("llama"), port=other.port)):
            for version in (2, 3, 4):
                if version > 2:
                    await policy.publish(version)
                assert (other.url in policy.router.urls) == (version >= back_at)
                await asyncio.gather(policy.check(version), policy.check(version, PROMPT[1:]))


@pytest.mark.parametrize("how", ["dies", "vanishes"])
async def test_an_engine_lost_in_the_middle_of_a_broadcast_holds_up_no_other(
    server, tiny_model, tmp_path, monkeypatch, how
):
    """One that vanishes with its machine closes no socket, and the sync's own deadline is past the test's."""
    other, receive, thaw, buckets = native_server(tiny_model("llama")), WeightRoutes._receive, threading.Event(), []

    def lost_at_the_second(routes, bucket):
        buckets.extend([bucket] * (routes._group.card["name"] == group))
        if buckets[1:] and buckets[1] is bucket:
            thaw.wait(1000 if how == "vanishes" else 0)
            routes._leave()
        return receive(routes, bucket)

    settings = [*METHODS["broadcast"], "generator.weight_sync_timeout=1000"]
    with (
        contextlib.closing(other),
        policy_on([other, server("llama")], tiny_model("llama"), tmp_path, *settings) as policy,
    ):
        await policy.publish(1)
        group = policy.sync._groups[policy.router.receivers[0]]["name"]
        try:
            with monkeypatch.context() as patch:
                patch.setattr(WeightRoutes, "_receive", lost_at_the_second)
                patch.setattr(publisher, "LAG_SECONDS", 3)
                await asyncio.wait_for(policy.publish(2), PATIENCE)
            assert policy.router.urls == [server("llama").url] and len(buckets) == 2
            await policy.check(2)
        finally:
            thaw.set()
        await policy.publish(3)
        assert len(policy.router.urls) == 2
        await asyncio.gather(policy.check(3), policy.check(3, PROMPT[1:]))


async def test_a_delta_on_other_weights_is_refused(server, tiny_model, tmp_path):
    with policy_on([server("llama")], tiny_model("llama"), tmp_path, f"{SYNC}=delta") as policy:
        await policy.publish(1)
        with policy_on([server("llama")], tiny_model("llama"), tmp_path / "other", f"{SYNC}=disk") as another_run:
            await another_run.publish(7)
            with pytest.raises(Error, match="(?s)no engine is left.*from other weights than the engine has"):
                await policy.publish(2)
            await another_run.check(7)


async def test_a_folder_that_cannot_be_written_leaves_the_engine_as_it_was(server, tiny_model, tmp_path):
    with policy_on([server("llama")], tiny_model("llama"), tmp_path, f"{SYNC}=disk") as policy:
        await policy.publish(1)
        (tmp_path / "sync").rename(tmp_path / "moved")
        (tmp_path / "sync").touch()
        with pytest.raises(Error, match="cannot write"):
            await policy.publish(2)
        await policy.check(1)


@pytest.mark.gpu
@pytest.mark.real_gpu
async def test_a_colocated_engine_reads_the_learners_gpu_memory(tiny_model, tmp_path):
    context = context_of(tiny_model("llama"), "trainer.device=cuda", "trainer.dtype=float32", f"{SYNC}=ipc", SMALL)
    with (
        LocalLauncher(context.config) as launcher,
        contextlib.closing(SyncedLearner(context, launcher, tmp_path)) as policy,
    ):
        for version in (1, 2):
            await policy.router.sleep()
            await policy.publish(version)
            await policy.check(version, tolerance=1e-3)


@pytest.mark.gpu
@pytest.mark.real_gpu
async def test_a_broadcast_from_one_gpu_to_another(tiny_model, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    settings = ["trainer.device=cuda", "trainer.dtype=float32", *METHODS["broadcast"]]
    two = context_of(tiny_model("llama"), *settings, "generator.num_inference_engines=2")
    with LocalLauncher(two.config) as launcher:
        second = SimpleNamespace(
            key=launcher.key, colocated=False, start_engine=lambda _, command: launcher.start_engine(1, command)
        )
        with contextlib.closing(SyncedLearner(context_of(tiny_model("llama"), *settings), second, tmp_path)) as policy:
            for version in (1, 2):
                await policy.publish(version)
                await policy.check(version, tolerance=1e-3)
