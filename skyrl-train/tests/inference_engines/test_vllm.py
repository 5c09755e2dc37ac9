"""The vLLM client and command, against the real package's parser, routes and models, in vllm_front.py."""

import base64
import contextlib
import dataclasses
import hashlib
from pathlib import Path

import httpx
import pytest
import seeing
from servers import PATIENCE, PROMPT, Launcher, SyncedLearner, context_of, engine_python

from skyrl_gym.pictures import model_ids
from skyrl_gym.rollout import SamplingParams, Transcript
from skyrl_train.error import ConfigError, Error, TrainingError
from skyrl_train.inference_engines.traces import Traces
from skyrl_train.packing import TokenSequence
from skyrl_train.placement.launcher import LocalLauncher
from skyrl_train.setup.engine_commands import engine_command
from skyrl_train.setup.engines import Engines, connect

pytestmark = pytest.mark.vllm

LORA = "trainer.policy.model.lora.rank=4"
BUCKET = {"names": ["model.norm.weight"], "dtypes": ["float32"], "shapes": [[32]]}


@pytest.fixture(scope="module")
def context(tiny_model):
    python = f"generator.engine_python={engine_python('vllm')}"
    return lambda *overrides: context_of(tiny_model(), "generator.backend=vllm", python, *overrides)


@pytest.fixture(scope="module")
def server(context):
    with started(context) as running:
        yield running


@contextlib.contextmanager
def started(context):
    """Started by our own command, with another program in the place of `-m vllm...`."""
    with LocalLauncher(context().config) as launcher:
        command = engine_command(context(LORA), launcher.key, "adapter", sleeps=False)
        words = [command.words[0], str(Path(__file__).parents[1] / "vllm_front.py"), *command.words[3:]]
        environment = {**command.environment, "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
        child = launcher.start_engine(0, dataclasses.replace(command, words=words, environment=environment))
        running = Launcher(child.url, key=launcher.key, ended=child.ended)
        Engines(context(), running).engine()
        headers = {"Authorization": f"Bearer {launcher.key}"}
        with httpx.Client(base_url=child.url, headers=headers, timeout=PATIENCE) as running.http:
            yield running


@pytest.fixture
def calls(server):
    server.http.get("/calls")
    return lambda: server.http.get("/calls").json()


@pytest.fixture
def client(server, context):
    return Engines(context(), server).engine().receivers[0]


async def test_its_processor_makes_our_ids_of_a_prompt_with_pictures(seeing_model):
    def context(*overrides):
        python = f"generator.engine_python={engine_python('vllm')}"
        return context_of(seeing_model("qwen3_vl"), "generator.backend=vllm", python, *overrides)

    messages = [seeing.user(seeing.picture(0), "and", seeing.picture(1, (16, 40)))]
    with started(context) as server:
        router, ids = connect(context(), server.urls, server.key), Transcript(context().chat, messages).ids
        assert (await router.sample(ids, SamplingParams(max_tokens=2))).ids == [10, 11]
        _, seen, hashes = server.http.get("/calls").json()[-1]
        assert seen == model_ids(ids) and len(set(hashes)) == 2
        smaller = context("trainer.vision.processor_kwargs.size={shortest_edge: 64, longest_edge: 256}")
        with pytest.raises(Error, match="processor_kwargs"):
            await router.sample(Transcript(smaller.chat, messages).ids, SamplingParams(max_tokens=2))


async def test_a_sync_from_disk_and_the_replies_after_it(server, context, calls, tmp_path):
    with contextlib.closing(SyncedLearner(context(), server, tmp_path)) as policy:
        await policy.publish(1)
        pause, (method, names), version, resume = calls()
        assert (pause, method) == (["pause_generation", "keep", "True"], "reload_weights")
        assert (version, resume) == (["version", "1"], ["resume_generation"])
        assert set(names) == set(policy.references[1].state_dict()) - {"lm_head.weight"}
        await policy.publish(2)
        params = SamplingParams(max_tokens=5, temperature=0.5, top_k=3, stop=("x",), stop_token_ids=(12,), seed=99)
        router = connect(context(), server.urls, server.key)
        sample = await router.sample(PROMPT, params)
        assert dataclasses.astuple(sample) == ([10, 11, 12], [-0.1, -0.11, -0.12], [1, 2, 2], "stop")
        assert calls()[-1][1:] == [{"temperature": 0.5, "top_k": 3, "top_p": 1, "seed": 99, "stop": ["x"]}, None]
        assert router.computed_tokens == len(PROMPT)
        assert (
            await policy.router.sample(PROMPT, SamplingParams(max_tokens=2, seed=2**63 - 1))
        ).stop_reason == "length"
        with pytest.raises(Error, match="400"):
            await policy.router.sample(PROMPT, SamplingParams(seed=2**70))


async def test_an_adapter_is_replaced_in_place_and_requests_name_it(server, context, calls, tmp_path):
    with contextlib.closing(
        SyncedLearner(context(LORA, "generator.weight_sync_backend=adapter"), server, tmp_path)
    ) as policy:
        for version in (3, 4):
            await policy.publish(version)
            assert (await policy.router.sample(PROMPT, SamplingParams(max_tokens=1))).versions == [version]
            made = calls()
            assert ["add_lora", True] in made and Path(made[-1][2]).name.startswith(f"version-{version}")


async def test_its_digests_are_ours_and_show_weights_that_did_not_arrive(server, context, tmp_path, monkeypatch):
    async def nothing(*unused):
        pass

    with contextlib.closing(SyncedLearner(context(), server, tmp_path)) as policy:
        await policy.publish(1)
        [client], name = policy.router.receivers, "model.layers.0.self_attn.o_proj.weight"
        weight = policy.references[1].state_dict()[name]
        assert (await client.held()).digests[name] == hashlib.sha256(weight.numpy()).hexdigest()
        monkeypatch.setattr(client, "load_files", nothing)
        with pytest.raises(TrainingError, match="kept its old weights"):
            await policy.publish(2)


async def test_the_steps_of_a_broadcast(client, calls):
    group = {"id": base64.b64encode(bytes(128)).decode(), "size": 2}
    await client.begin_update()
    await client.join(group)
    await client.receive(group, BUCKET)
    await client.finish_update(5)
    await client.leave(group)
    assert calls()[1:] == [
        ["init_transfer", "NCCLWeightTransferInitInfo"],
        ["start_weight_update"],
        ["update_weights", BUCKET["names"], []],
        ["finish_weight_update", "None"],
        ["version", "5"],
        ["resume_generation"],
        ["shutdown_weight_transfer_engine"],
    ]


async def test_the_steps_of_a_colocated_sync(client, calls):
    shared = {"gpu": "GPU-0", "handles": [{"offset": 0, "storage": ["abcd", 128, 0, False, "ef", 0, "01", True]}]}
    await client.sleep()
    await client.begin_update()
    await client.open_handles(BUCKET, [shared])
    await client.finish_update(6)
    made = calls()
    assert made[0][:2] == ["sleep", "2"] and made[1] == ["wake_up", "['weights']"]
    assert made[4] == ["update_weights", BUCKET["names"], [["abcd", [32]]]]
    assert made[-2:] == [["wake_up", "None"], ["resume_generation"]]


def test_the_key_guards_the_routes_that_change_weights(server):
    assert httpx.post(server.http.base_url.join("/collective_rpc"), json={}, timeout=PATIENCE).status_code == 401


def test_vllm_takes_the_other_commands(server, context):
    def parsed(method, sleeps, *overrides, route="/parse"):
        words = engine_command(context(*overrides), "key", method, sleeps).words[4:]
        return server.http.post(
            route,
            json=[word.format(host="::1", port=1) if word[1:5] in ("host", "port") else word for word in words],
        ).json()

    assert parsed("ipc", True)[:3] == ["ipc", "raw_logprobs", True]
    settings = ["generator.sampling_params.temperature=0.7", "generator.engine_init_kwargs.enable_prefix_caching=false"]
    assert parsed("broadcast", False, *settings) == ["nccl", "processed_logprobs", False, False]
    replay = ["trainer.algorithm.enable_sample_support_replay=true", "generator.sampling_params.top_k=9"]
    assert parsed("disk", False, *replay)[1] == "processed_logprobs"
    assert parsed("disk", False, "generator.quantization=fp8", route="/quantization") == ["torch.float8_e4m3fn"] * 2
    with pytest.raises(ConfigError, match="port follows from other settings"):
        parsed("disk", False, "generator.engine_init_kwargs.port=1")


async def test_sets_routes_and_a_teachers_logprobs_are_read_from_its_replies(client, monkeypatch):
    monkeypatch.setattr(
        client, "_terms", dataclasses.replace(client._terms, traces=Traces(True, True), route_shape=(1, 1))
    )
    sample = await client.sample(PROMPT, SamplingParams(max_tokens=2, top_k=5, seed=98))
    assert sample.support.sets() == [[10, 0], [11, 0]] and sample.routes.ravel().tolist() == [*PROMPT, 10]
    with pytest.raises(Error, match="did not send the set"):
        await client.sample(PROMPT, SamplingParams(max_tokens=2, top_k=5))
    assert await client.score(TokenSequence([1, 5, 6, 7, 8], [1, 3]), 1.0) == [-0.05, -0.07]
