"""One real SGLang server on the CPU, started by our own command: each sync, and training through it."""

import asyncio
import contextlib
import subprocess
from dataclasses import replace

import httpx
import pytest
import seeing
import tiny
import torch
from conftest import ENVS
from servers import PATIENCE, PROMPT, Launcher, SyncedLearner, context_of, engine_python, until

import skyrl_train
from skyrl_gym.rollout import SamplingParams, Transcript
from skyrl_train.error import ConfigError, Error, TrainingError
from skyrl_train.models.saving import save_tokenizer
from skyrl_train.placement.launcher import LocalLauncher
from skyrl_train.setup import engines
from skyrl_train.setup.engine_commands import engine_command
from skyrl_train.setup.engines import Engines

pytestmark = pytest.mark.sglang

SYNC, LORA = "generator.weight_sync_backend", "trainer.policy.model.lora.rank=4"
METHODS = {
    "disk": [f"{SYNC}=disk", "generator.weight_sync_bucket_mb=0.02"],
    "broadcast": [f"{SYNC}=broadcast", "generator.weight_sync_bucket_mb=0.02"],
    "adapter": [f"{SYNC}=adapter", LORA, "trainer.policy.model.lora.alpha=6"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """On a CPU, SGLang pads an MLP to a multiple of 32, and an adapter would no longer fit it."""
    return tiny.save(tmp_path_factory.mktemp("sglang") / "model", intermediate_size=64)


@pytest.fixture(scope="module")
def context(model):
    python = f"generator.engine_python={engine_python('sglang')}"
    return lambda *overrides: context_of(model, "generator.backend=sglang", python, *overrides)


@pytest.fixture(scope="module")
def started(context, tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        LocalLauncher(context().config, tmp_path_factory.mktemp("logs")) as launcher,
    ):
        patch.setenv("OMP_NUM_THREADS", "1")
        child = launcher.start_engine(0, engine_command(context(LORA), launcher.key, "adapter", sleeps=False))
        yield Launcher(child.url, key=launcher.key, ended=child.ended)


@pytest.fixture
async def server(started, context, tmp_path):
    """With the model's own weights, which an adapter is on top of."""
    with contextlib.closing(SyncedLearner(context(), started, tmp_path / "fresh")) as policy:
        await policy.publish(0, scale=0)
    return started


@pytest.fixture
def policy_with(server, context, tmp_path):
    return lambda *overrides: contextlib.closing(SyncedLearner(context(*overrides), server, tmp_path))


def requests_of(server):
    headers = {"Authorization": f"Bearer {server.key}"}
    (load,) = httpx.get(f"{server.urls[0]}/v1/loads", headers=headers, timeout=PATIENCE).json()["loads"]
    return load["num_running_reqs"] + load["num_waiting_reqs"]


@pytest.mark.parametrize("method", METHODS)
async def test_a_request_started_after_a_sync_uses_its_version(policy_with, method):
    with policy_with(*METHODS[method]) as policy:
        for version in (1, 2):
            await policy.publish(version)
            await policy.check(version)
            await policy.check(version, temperature=1.3, top_k=3, top_p=0.8)
            await policy.check(version, temperature=0)


@pytest.mark.parametrize("method", METHODS)
async def test_a_reply_in_flight_goes_on_and_each_token_has_its_version(policy_with, server, method):
    with policy_with(*METHODS[method]) as policy:
        await policy.publish(1)
        policy.move(2)
        replies = asyncio.gather(*(policy.router.sample(PROMPT, SamplingParams(max_tokens=400)) for _ in range(4)))
        await until(lambda: requests_of(server) == 4)
        await policy.sync.publish(2)
        await policy.check(2)
        samples = await replies
    assert any({*sample.versions} == {1, 2} for sample in samples)
    for sample in samples:  # SGLang computes the KV again, so each token is just as its version would draw it
        by_version = {version: policy.expected(version, PROMPT, sample.ids) for version in (1, 2)}
        expected = torch.where(torch.tensor(sample.versions) == 1, by_version[1], by_version[2])
        assert len(sample.ids) == 400 and sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


async def test_a_reply_ends_only_where_it_was_asked_to(policy_with, server):
    with policy_with() as policy:
        await policy.publish(1)
        greedy = await policy.check(1, temperature=0)
        token = next(token for token in greedy.ids[1:] if token > tiny.EOS)
        for stop in ({"stop": (tiny.TOKENS[token],)}, {"stop_token_ids": (token,)}):
            sample = await policy.check(1, temperature=0, **stop)
            assert (sample.ids, sample.stop_reason) == (greedy.ids[: greedy.ids.index(token) + 1], "stop")
        # At this temperature the model's own end comes about one token in forty, and SGLang would stop there.
        never = {"temperature": 50, "max_tokens": 200, "stop_token_ids": (len(tiny.TOKENS),)}
        samples = await asyncio.gather(*(policy.check(1, **never) for _ in range(4)))
        assert {len(one.ids) for one in samples} == {200} and any(tiny.EOS in one.ids[:-1] for one in samples)
        with pytest.raises(Error, match="400"):
            await policy.router.sample(PROMPT * 100, SamplingParams())


async def test_a_server_that_a_killed_run_left_in_mid_sync_is_used_again(policy_with, server):
    for path, body in (("pause_generation", {"mode": "retract"}), ("begin_weight_update", {})):
        headers = {"Authorization": f"Bearer {server.key}"}
        httpx.post(f"{server.urls[0]}/{path}", json=body, headers=headers, timeout=PATIENCE).raise_for_status()
    with policy_with(*METHODS["broadcast"]) as policy:
        await policy.publish(1)
        await policy.check(1)


async def test_the_longest_prompt_that_we_allow_is_the_longest_that_it_takes(policy_with):
    with policy_with("generator.max_sequence_length=512") as policy:
        await policy.publish(1)
        longest = (PROMPT * 20)[: policy.context.prompt_room]
        await policy.check(1, longest, max_tokens=1)
        with pytest.raises(Error, match="400"):
            await policy.router.sample([*longest, 3], SamplingParams(max_tokens=1))


def test_episodes_are_cut_at_what_its_cache_holds(server, context, monkeypatch, caplog):
    """As if it had found room for less than we asked."""
    monkeypatch.setattr("skyrl_train.setup.context.RESERVED_TOKENS", 0)
    (engines := Engines(ours := context(), server)).engine()
    assert replace(ours, engine_limit=engines.limit).max_sequence_length == 506 and "only 506 tokens" in caplog.text


@pytest.mark.parametrize("method", METHODS)
async def test_weights_that_did_not_arrive_stop_the_run(policy_with, monkeypatch, method):
    async def nothing(*unused, **others):
        return {"failed": {}}

    with policy_with(*METHODS[method]) as policy:
        await policy.publish(1)
        monkeypatch.setattr(policy.router.receivers[0], "load_files", nothing)
        monkeypatch.setattr(policy.sync, "_pass_on", nothing, raising=False)
        with pytest.raises(TrainingError, match="version 2, the engine at .* (kept its old|holds other) weights"):
            await policy.publish(2)


def test_the_server_wants_its_key(server, context):
    with pytest.raises(Error, match="refuses our key"):
        Engines(context(), Launcher(*server.urls)).engine()


@pytest.fixture
def train(server, model, configure, monkeypatch):
    def train(*overrides):
        monkeypatch.setenv("SKYRL_API_KEY", server.key)
        remote = ["generator.backend=sglang", f"generator.remote_inference_engine_urls={server.urls[0]}"]
        remote.append(f"trainer.policy.model.path={model}")
        return [line for line in skyrl_train.train(configure(*remote, *overrides)).metrics if line["step"]]

    return train


def test_a_task_is_learnt_with_a_small_gap_after_every_sync(train):
    steps = train("trainer.max_training_steps=15", "data.val_data=[]")
    assert len(steps) == 15 and max(line["policy/logprob_gap"] for line in steps) < 1e-3
    rewards = [line["reward/avg_raw_reward"] for line in steps]
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.3


@pytest.mark.parametrize("method", METHODS)
def test_training_with_weights_that_change_in_flight(train, method):
    steps = train("trainer.max_staleness=1", "trainer.max_training_steps=5", "data.val_data=[]", *METHODS[method])
    assert len(steps) == 5 and all(line["rollout/failed"] == 0 for line in steps)
    assert max(line.get("policy/logprob_gap", 0) for line in steps) < 1e-3


def test_the_learner_replays_the_sets_that_it_drew_from(train):
    settings = ["trainer.algorithm.enable_sample_support_replay=true", "generator.sampling_params.top_p=0.6"]
    steps = train(*settings, "generator.sampling_params.top_k=30", "generator.sampling_params.temperature=0.8")
    assert all(line["policy/logprob_gap"] < 1e-4 and 1 <= line["replay/support_size"] < 25 for line in steps)
    with pytest.raises(ConfigError, match="only under a top-k"):
        train(*settings)


def test_it_teaches_as_a_teacher_in_the_process_does(server, model, configure, monkeypatch, tmp_path):
    monkeypatch.setenv("SKYRL_API_KEY", server.key)
    settings = [f"trainer.teacher.model={model}", "trainer.max_training_steps=1", f"environment.env_class={ENVS}:Twice"]
    places = [f"trainer.teacher.server_url={server.urls[0]}", f"trainer.output_dir={tmp_path / 'local'}"]
    served, local = (skyrl_train.train(configure(*settings, place)).metrics[-1] for place in places)
    for key in ("opd/reverse_kl", "policy/grad_norm"):
        assert served[key] == pytest.approx(local[key], rel=1e-3)


async def test_pictures_after_a_sync(seeing_model, tmp_path):
    python = f"generator.engine_python={engine_python('sglang')}"
    context = context_of(seeing_model("qwen3_vl"), "generator.backend=sglang", python)
    with (
        LocalLauncher(context.config, tmp_path) as launcher,
        contextlib.closing(SyncedLearner(context, launcher, tmp_path)) as policy,
    ):
        await policy.publish(1)
        save_tokenizer(tmp_path / "export-1", context.chat.tokenizer)
        for seed in (0, 1):  # the prompts differ only in their first picture
            messages = [seeing.user(seeing.picture(seed), "and", seeing.picture(2, (16, 40)))]
            sample = await policy.router.sample(
                Transcript(context.chat, messages).ids, SamplingParams(max_tokens=4, seed=1)
            )
            expected = seeing.Stock(tmp_path / "export-1").logprobs(messages, sample.ids).detach()
            torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=2e-3, rtol=0)


PARSE = """
import argparse, pathlib, sys, sglang
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
given, models = parser.parse_args(sys.argv[1:]), pathlib.Path(sglang.__file__).parent / "srt/models"
reloading = sorted(path.stem for path in models.glob("*.py") if "@supports_quantized_rl_reload" in path.read_text())
print(given.quantization, given.load_format, *reloading)
"""


def test_its_parser_takes_the_flags_for_fp8_and_its_loader_the_models_that_we_allow(context):
    python, _, _, *words = engine_command(context("generator.quantization=fp8"), "key", "broadcast", False).words
    words = [{"{port}": "1"}.get(word, word) for word in words]
    printed = subprocess.check_output([python, "-c", PARSE, *words], text=True)
    assert printed.splitlines()[-1].split() == ["fp8", "flash_rl", *engines._SGLANG_REQUANTIZES]
