"""`trainer` under torchrun, two `inference` servers, and runs that use them."""

import contextlib
import json
import shutil
import threading
import time
from pathlib import Path

import httpx
import psutil
import pytest
from processes import alive, under, until
from safetensors.torch import load_file

from skyrl_train import dpo, train
from skyrl_train.error import CheckpointError, ConfigError, LearnerLost
from skyrl_train.placement.launcher import Child, Command, free_port

pytestmark = pytest.mark.integrations

KEY = "for-the-tests"
ONE_THREAD = {"SKYRL_API_KEY": KEY, "OMP_NUM_THREADS": "1"}


def serving(words):
    return Child("server", Command([*words, "trainer.device=cpu", "--port", "{port}"]), "127.0.0.1", None, ONE_THREAD)


def two_ranks(model, *settings):
    torchrun = ["{python}", "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    torchrun += ["--master-port", str(free_port("127.0.0.1"))]
    own = [f"trainer.policy.model.path={model}", "trainer.policy.optimizer_config.lr=1e-2", *settings]
    return serving([*torchrun, "-m", "skyrl_train", "trainer", *own])


class Servers:
    def __init__(self, model):
        own = [f"trainer.policy.model.path={model}", "generator.kv_cache_tokens=4096"]
        self.trainer = two_ranks(model)
        self.engines = [serving(["{python}", "-m", "skyrl_train", "inference", *own]) for _ in range(2)]

    def settings(self, engines=2):
        urls = ",".join(engine.url for engine in self.engines[:engines])
        return [f"trainer.placement.trainer_url={self.trainer.url}", f"generator.remote_inference_engine_urls=[{urls}]"]


@pytest.fixture(scope="module")
def running(tiny_model):
    servers = Servers(tiny_model())
    yield servers
    ranks = alive(psutil.Process(servers.trainer.pid).children(recursive=True)) if not servers.trainer.ended() else []
    for child in (servers.trainer, *servers.engines):
        child.stop()
    assert until(lambda: not alive(ranks), 60)


@pytest.fixture
def servers(running, monkeypatch):
    monkeypatch.setenv("SKYRL_API_KEY", KEY)
    return running


def weights(run):
    return load_file(run.folder / "export/model.safetensors")


def assert_same_run(found, expected):
    for name in ("reward/avg_raw_reward", "eval/all/avg_score", "policy/grad_norm", "policy/ref_kl", "critic/loss"):
        assert [line.get(name) for line in found.metrics] == [
            pytest.approx(line[name], rel=2e-3, abs=1e-5) if name in line else None for line in expected.metrics
        ]
    ours, theirs = weights(found), weights(expected)
    assert sum((ours[name] - theirs[name]).abs().sum() for name in theirs) < 1e-5 * sum(
        t.numel() for t in theirs.values()
    )


def test_the_task_is_learnt(servers, arguments, command, tmp_path):
    done = command("orchestrator", *arguments, *servers.settings(), "trainer.max_training_steps=15")
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert lines[0]["eval/all/avg_score"] < 0.3 and lines[-1]["eval/all/avg_score"] > 0.9
    assert max(line["policy/logprob_gap"] for line in lines[1:]) < 1e-4


def test_a_later_run_starts_afresh_and_equals_one_process(servers, configure, tmp_path):
    algorithm = "trainer.algorithm={preset: ppo, use_kl_loss: true}"
    alone = train(configure(algorithm, f"trainer.output_dir={tmp_path / 'alone'}"))
    assert_same_run(train(configure(algorithm, *servers.settings())), alone)


def test_a_teacher_on_the_trainers_ranks_equals_one_process(servers, configure, tiny_model, tmp_path):
    settings = [f"trainer.teacher.model={tiny_model(seed=1)}", "generator.sampling_params.top_k=9"]
    settings += ["trainer.algorithm={enable_sample_support_replay: true, opd: {use_task_reward: true}}"]
    alone = train(configure(*settings, f"trainer.output_dir={tmp_path / 'alone'}"))
    trainer = two_ranks(tiny_model(), settings[0])
    try:
        where = [f"trainer.placement.trainer_url={trainer.url}", servers.settings(1)[1]]
        until(lambda: trainer.ended() or answers(trainer.url))
        assert_same_run(train(configure(*settings, *where)), alone)
    finally:
        trainer.stop()


def test_a_checkpoint_of_two_ranks_resumes_on_one_and_back(servers, configure, tmp_path):
    whole = train(configure("trainer.eval_interval=1", f"trainer.output_dir={tmp_path / 'whole'}"))
    for step, where in enumerate((servers.settings(), [], servers.settings()), 1):
        moved = train(configure("trainer.eval_interval=1", f"trainer.max_training_steps={step}", *where))
    assert_same_run(moved, whole)


@pytest.mark.megatron
def test_a_run_on_megatron_equals_one_process_and_resumes(servers, configure, tiny_model, tmp_path):
    algorithm = "trainer.algorithm={preset: ppo, use_kl_loss: true}"
    megatron = ["trainer.strategy=megatron", "trainer.policy.megatron_config.tensor_model_parallel_size=2"]
    trainer = two_ranks(tiny_model(), *megatron, f"trainer.plugins={Path(__file__).parents[1] / 'megatron_on_cpu.py'}")
    try:
        alone = train(configure(algorithm, "trainer.eval_interval=1", f"trainer.output_dir={tmp_path / 'alone'}"))
        where = [f"trainer.placement.trainer_url={trainer.url}", servers.settings(1)[1], *megatron]
        until(lambda: trainer.ended() or answers(trainer.url))
        assert trainer.ended() is None, trainer.ended()
        for steps in (2, 3):
            run = train(configure(algorithm, *where, "trainer.eval_interval=1", f"trainer.max_training_steps={steps}"))
    finally:
        trainer.stop()
    assert_same_run(run, alone)
    assert max(line["policy/logprob_gap"] for line in run.metrics[1:]) < 1e-4


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", timeout=1)


def test_dpo_takes_the_same_ranks(servers, configure, write_rows, tmp_path):
    rows = write_rows([{"prompt": f"q{at}", "chosen": "aa", "rejected": "b" * at} for at in range(1, 5)])
    data = [f"data.train_data={rows}", "data.val_data=[]"]
    alone = dpo(configure(*data, f"trainer.output_dir={tmp_path / 'alone'}"))
    assert_same_run(dpo(configure(*data, servers.settings()[0])), alone)


def test_sampling_runs_ahead(servers, configure):
    lines = train(configure(*servers.settings(), "trainer.max_staleness=2", "trainer.max_training_steps=20")).metrics
    assert (
        0 < max(line.get("staleness/max_version_gap", 0) for line in lines) <= 2
        and lines[-1]["eval/all/avg_score"] > 0.9
    )


def test_what_the_trainer_refuses_leaves_it_serving(servers, configure, monkeypatch, tmp_path):
    with pytest.raises(ConfigError, match="lr is 0.5 here, and 0.01 on the trainer"):
        train(configure(*servers.settings(), "trainer.policy.optimizer_config.lr=0.5"))
    run = train(configure(*servers.settings(), "trainer.max_training_steps=1"))
    next(run.folder.glob("checkpoints/global_step_1/policy/shard-00002-*")).unlink()
    with pytest.raises(CheckpointError, match="a file is missing"):
        train(configure(*servers.settings()))
    shutil.rmtree(run.folder)

    def post(key, kind):
        headers = {"authorization": f"Bearer {key}", "content-type": kind}
        return httpx.post(f"{servers.trainer.url}/call", content=b"junk", headers=headers, timeout=60).status_code

    binary = "application/octet-stream"
    assert [post("wrong", binary), post(KEY, "text/plain"), post(KEY, binary)] == [401, 415, 422]
    monkeypatch.delenv("SKYRL_API_KEY")
    with pytest.raises(ConfigError, match="SKYRL_API_KEY"):
        train(configure(*servers.settings()))
    assert servers.trainer.ended() is None


def after_step(metrics, step, action):
    def wait():
        until(lambda: metrics.exists() and len(metrics.read_text().splitlines()) > step)
        action()

    threading.Thread(target=wait, daemon=True).start()


def test_a_killed_engine_loses_no_prompt(servers, configure, tmp_path):
    after_step(tmp_path / "run/metrics.jsonl", 2, psutil.Process(servers.engines[1].pid).kill)
    lines = train(configure(*servers.settings(), "trainer.max_training_steps=12")).metrics[1:]
    assert "SIGKILL" in servers.engines[1].ended()
    assert [(line["rollout/failed"], line["episodes/Letter/scored"]) for line in lines] == [(0, 16)] * 12
    assert max(line["policy/logprob_gap"] for line in lines) < 1e-4


def test_a_killed_rank_ends_the_run(servers, configure, tmp_path):
    ranks, killed = under(servers.trainer.pid, "trainer"), []
    after_step(tmp_path / "run/metrics.jsonl", 3, lambda: (ranks[-1].kill(), killed.append(time.monotonic())))
    with pytest.raises(LearnerLost, match="its own output has the cause"):
        train(configure(*servers.settings(1), "trainer.max_training_steps=9999", "trainer.ckpt_interval=2"))
    assert time.monotonic() - killed[0] < 60 and len(ranks) == 2
    assert "SIGKILL" in until(servers.trainer.ended, 120) and not alive(ranks)
    assert (tmp_path / "run/checkpoints/global_step_2").is_dir()
