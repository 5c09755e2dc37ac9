"""The router and `Engines`, over real native servers."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import threading

import psutil
import pytest
from servers import PROMPT, Launcher, context_of, native_server, policy_on, until

import skyrl_train
from skyrl_gym.rollout import SamplingParams
from skyrl_train.error import ConfigError, Error
from skyrl_train.inference_engines.remote.native import NativeClient
from skyrl_train.placement.launcher import LocalLauncher
from skyrl_train.setup.engines import Engines, check_engines, check_launch, connect, sync_method

SAMPLING = "generator.sampling_params"
SHORT = SamplingParams(max_tokens=2)
SYNC, URLS = "generator.weight_sync_backend", "generator.remote_inference_engine_urls"


@pytest.fixture(scope="module")
def pair(tiny_model):
    with contextlib.ExitStack() as held:
        yield [held.enter_context(contextlib.closing(native_server(tiny_model()))) for _ in range(2)]


@pytest.fixture
async def told_apart(pair, tiny_model, tmp_path):
    """Gives a router whose replies say, by their version, which engine drew them."""
    for version, server in enumerate(pair):
        with policy_on([server], tiny_model(), tmp_path) as policy:
            await policy.publish(version)

    def router(*overrides):
        return connect(context_of(tiny_model(), *overrides), [server.url for server in pair], None)

    return router


async def engines_of(router, prompts):
    return [sample.versions[0] for sample in await asyncio.gather(*(router.sample(ids, SHORT) for ids in prompts))]


async def test_groups_are_spread_and_each_stays_with_its_episodes(told_apart):
    router, prompts = told_apart(), [[*PROMPT, group] for group in range(3, 9)]  # after a common system prompt
    first = await engines_of(router, [prompt for prompt in prompts for _ in range(4)])
    homes = first[::4]
    assert first == [home for home in homes for _ in range(4)] and sorted(homes) == [0, 0, 0, 1, 1, 1]
    assert await engines_of(router, [[*prompt, 7, 7] for prompt in reversed(prompts)]) == homes[::-1]
    assert len(PROMPT) * 2 <= router.computed_tokens < len(PROMPT) * 2 + 30 * 4


async def test_a_group_that_fills_its_engine_spills_over(told_apart):
    assert sorted(await engines_of(told_apart("generator.max_num_seqs=4"), [PROMPT] * 8)) == [0] * 4 + [1] * 4


async def test_a_reply_in_parts_is_the_whole_reply(told_apart):
    router, greedy, parts = told_apart(), SamplingParams(max_tokens=30, temperature=0), []
    joined, whole = await router.sample_in_parts(PROMPT, greedy, parts.append), await router.sample(PROMPT, greedy)
    assert [len(part.ids) for part in parts] == [8, 16, 6]
    assert [token for part in parts for token in part.ids] == joined.ids == whole.ids
    assert joined.logprobs == pytest.approx(whole.logprobs, abs=1e-5) and joined.stop_reason == "length"
    ending = SamplingParams(max_tokens=30, temperature=0, stop_token_ids=(whole.ids[9],))
    assert (await router.sample_in_parts(PROMPT, ending, parts.append)).ids == (await router.sample(PROMPT, ending)).ids


async def test_a_bad_request_fails_alone_and_a_cancelled_one_is_aborted(told_apart, pair):
    router = told_apart()
    with pytest.raises(Error, match="all from 0 to"):
        await router.sample([10**6], SHORT)
    replies = asyncio.gather(*(router.sample(PROMPT, SamplingParams(max_tokens=480, seed=seed)) for seed in range(64)))
    await until(lambda: pair[0].health()["requests"])
    replies.cancel()
    await until(lambda: not pair[0].health()["requests"])
    await engines_of(router, [PROMPT])
    assert len(router.urls) == 2 and router.computed_tokens < 64 * 480 / 2


async def test_an_engine_that_was_started_anew_is_not_believed(pair, tiny_model, tmp_path):
    other = native_server(tiny_model())
    with policy_on([other, pair[0]], tiny_model(), tmp_path) as policy:
        await policy.publish(4)
        other.close()
        with contextlib.closing(native_server(tiny_model(), port=other.port)):
            await policy.check(4)
            assert policy.router.urls == [pair[0].url]


async def test_requests_leave_an_engine_that_hangs(pair, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("skyrl_train.inference_engines.remote.router.WATCH_SECONDS", 0.05)
    with policy_on(pair, tiny_model(), tmp_path, "generator.engine_timeout=3") as policy:
        await policy.publish(1)
        pair[0].loop.call_soon_threadsafe((thaw := threading.Event()).wait)
        try:
            await asyncio.gather(policy.check(1), policy.check(1, PROMPT[1:]))
        finally:
            thaw.set()
        assert policy.router.urls == [pair[1].url]


@pytest.mark.slow
def test_a_run_outlasts_a_killed_engine_and_loses_no_prompt(configure, monkeypatch):
    """Of two launched engines, one is killed in the second step, with requests on their way to it."""
    pids, replies, killed = {}, [], []
    start, sample = LocalLauncher.start_engine, NativeClient.sample

    def start_and_note(launcher, index, command):
        child = start(launcher, index, command)
        pids[child.url] = child.pid
        return child

    async def sample_and_kill(client, prompt_ids, params):
        if len(replies) >= 24 and not killed:
            killed.append(client.url)
            os.kill(pids[client.url], signal.SIGKILL)
        replies.append(await sample(client, prompt_ids, params))
        return replies[-1]

    monkeypatch.setattr(LocalLauncher, "start_engine", start_and_note)
    monkeypatch.setattr(NativeClient, "sample", sample_and_kill)
    settings = ["generator.num_inference_engines=2", f"{SYNC}=broadcast", "trainer.train_batch_size=3"]
    result = skyrl_train.train(configure(*settings, "data.val_data=[]"))
    steps = [line for line in result.metrics if line["step"]]
    assert killed and len(steps) == 3 and len(replies) == 3 * 3 * 8
    assert all(line["rollout/failed"] == 0 and line["policy/logprob_gap"] < 1e-4 for line in steps)
    assert not any(map(psutil.pid_exists, pids.values())) and not (result.folder / ".weights").exists()


def test_eval_and_synthesize_give_a_running_engine_their_weights(pair, configure, tmp_path):
    def replies(name, *overrides):
        checkpoints = f"trainer.eval_checkpoints={tmp_path / 'run'}"
        folder = skyrl_train.evaluate(
            configure(checkpoints, f"trainer.output_dir={tmp_path / name}", *overrides)
        ).folder
        dumps = [path for path in sorted(folder.glob("dumped_evals/*/*.jsonl")) if "aggregated" not in path.name]
        return [json.loads(line)["output_response"] for path in dumps for line in path.read_text().splitlines()]

    skyrl_train.train(configure("trainer.max_training_steps=2", "trainer.ckpt_interval=1"))
    remote = f"{URLS}={pair[0].url}/v1"
    assert replies("remote", remote) == replies("embedded") != []
    assert pair[0].health()["version"] == 2
    assert skyrl_train.synthesize(configure(remote, f"trainer.output_dir={tmp_path / 'data'}")).metrics
    assert pair[0].health()["version"] == 0


def test_an_engine_that_cannot_start_fails_the_wait_with_its_output(tiny_model):
    context = context_of(tiny_model(), "generator.backend=sglang", f"generator.engine_python={sys.executable}")
    with LocalLauncher(context.config) as launcher, pytest.raises(Error, match="(?s)exited with status 1.*'sglang'"):
        Engines(context, launcher).engine()


def test_a_server_that_is_not_ours_is_refused(pair, tiny_model, monkeypatch):
    def wait(url, *overrides, model=None):
        Engines(context_of(model or tiny_model(), f"{URLS}={url}", *overrides), Launcher()).engine()

    with pytest.raises(ConfigError, match="serves .*llama"):
        wait(pair[0].url, model=tiny_model("qwen3"))
    with pytest.raises(ConfigError, match="check generator.backend"):
        wait(pair[0].url, "generator.backend=vllm")
    with contextlib.closing(native_server(tiny_model(), "generator.max_sequence_length=64", key="k")) as small:
        with pytest.raises(ConfigError, match="set SKYRL_API_KEY"):
            wait(small.url)
        monkeypatch.setenv("SKYRL_API_KEY", "k")
        with pytest.raises(ConfigError, match="takes 64 tokens, not 512"):
            wait(small.url)
    with pytest.raises(Error, match="start_timeout has passed.*did not answer /health"):
        wait(small.url, "trainer.placement.start_timeout=0.1")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (f"{SYNC}=memory generator.num_inference_engines=2", "not in the learner's process"),
        (f"{SYNC}=adapter", "lora.rank is 0"),
        (f"{SYNC}=adapter generator.backend=sglang trainer.policy.model.lora.rank=2", "LoRA needs a GPU"),
        (f"{SYNC}=ipc", "on a CPU"),
        (f"{SYNC}=delta generator.backend=sglang", "only the native engine"),
        ("generator.backend=sglang", "extra 'sglang'"),
        ("generator.backend=vllm generator.engine_python=/no/python", "is not a program"),
        ("generator.backend=vllm generator.inference_engine_tensor_parallel_size=3", "4 heads"),
        (f"generator.backend=vllm {SAMPLING}.temperature=0.7 {SAMPLING}.top_k=5", "before the temperature"),
        (f"{URLS}=ftp://a", "not of the form"),
        (f"{URLS}=['a:1','http://a:1/']", "twice"),
    ],
)
def test_what_cannot_work_is_refused_without_a_server(tiny_model, settings, said):
    with pytest.raises(ConfigError, match=said):
        check_engines(context := context_of(tiny_model(), *settings.split()))
        check_launch(context.config)


def test_auto_chooses_by_where_the_engines_are(tiny_model):
    def chosen(colocated, *overrides):
        ray = ["trainer.device=cuda", "trainer.placement.policy_num_gpus_per_node=2"]
        return sync_method(context_of(tiny_model(), *ray, *overrides), colocated)

    assert (chosen(True), chosen(False), chosen(False, "generator.backend=vllm")) == ("ipc", "broadcast", "disk")
    assert chosen(True, "generator.backend=sglang", "generator.engine_python=elsewhere") == "disk"
    assert chosen(True, "trainer.policy.model.lora.rank=2") == "adapter"
    for colocated, method in ((True, "broadcast"), (False, "ipc")):
        with pytest.raises(ConfigError, match=method):
            chosen(colocated, f"{SYNC}={method}")
