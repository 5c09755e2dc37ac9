"""Runs on a real Ray cluster of two nodes, and on one that a run starts itself."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time

import cluster
import psutil
import pyarrow.parquet as pq
import pytest
import torch
from conftest import ENVS
from processes import alive, under, until
from safetensors.torch import load_file

from skyrl_train import train

pytestmark = pytest.mark.integrations

PLUGIN = """
import os
import ray
from envs import Letter
from skyrl_gym import register
from skyrl_train.algorithms import LossTerms, register_policy_loss

class Placed(Letter):
    def step(self, action):
        if os.path.exists("run/checkpoints/global_step_10") and not os.path.exists("died"):
            open("died", "w").close()
            os._exit(1)
        return super().step(action)

    def get_metrics(self):
        return {"in_actor": ray.get_runtime_context().get_actor_id() is not None}

register("placed", Placed)

@register_policy_loss("plain")
def plain(inputs, config):
    return LossTerms(-inputs.advantages * inputs.logprobs)
"""
SCRIPT = """
import shutil, sys
from skyrl_gym import register
from skyrl_train import load_config, train
from skyrl_train.placement.user_code import UserCode

gather = UserCode.of_this_process

def gather_and_hide():  # as if the other nodes had never had the files
    code = gather()
    shutil.rmtree("mine")
    return code

UserCode.of_this_process = gather_and_hide
train(load_config(sys.argv[1:]))
"""
PAUSING = """
import os, sys, time
from skyrl_train import load_config, train
from skyrl_train.entrypoints.terminal import as_command
from skyrl_train.weight_sync.publisher import BroadcastSync

def pause(name):  # once, until the test has done its harm
    if not os.path.exists(f"{name}.done"):
        open(name, "w").close()
        while not os.path.exists(f"{name}.done"):
            time.sleep(0.05)

def after_step(metrics):
    if metrics["step"] in (3, 7):
        pause(f"step-{metrics['step']}")

async def pass_on(self, bucket, pass_on=BroadcastSync._pass_on):
    if os.path.exists("run/checkpoints/global_step_4") and "model.norm.weight" in bucket["names"]:
        pause("sync")
    await pass_on(self, bucket)

BroadcastSync._pass_on = pass_on
with as_command():
    train(load_config(sys.argv[1:]), callbacks=[after_step])
"""


@pytest.fixture(scope="module")
def nodes():
    with cluster.two_nodes(cpus=2) as started:
        yield started


@pytest.fixture
def on_cluster(nodes, arguments, monkeypatch):
    for name, value in cluster.VARIABLES.items():
        monkeypatch.setenv(name, value)
    return [*arguments, f"trainer.placement.ray_address={nodes[0]}"]


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def programs(nodes, word):
    return [under(node.pid, word) for node in nodes[1]]


def test_two_nodes_learn_with_the_users_own_code(on_cluster, nodes, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/plugin.py").write_text(PLUGIN)
    shutil.copy(ENVS, tmp_path / "mine")
    own = ["trainer.plugins=mine/plugin.py", "environment.env_class=placed", "trainer.algorithm.policy_loss_type=plain"]
    own += ["trainer.placement={policy_num_nodes: 2, policy_num_gpus_per_node: 1, num_env_workers: 1}"]
    own += ["trainer.placement.cpus_per_worker=1", "trainer.max_staleness=1", "trainer.max_training_steps=20"]
    with subprocess.Popen([sys.executable, "-c", SCRIPT, *on_cluster, *own], cwd=tmp_path) as run:
        until(lambda: run.poll() is not None or (tmp_path / "run/metrics.jsonl").exists(), 600)
        ours = [
            [*one, *other] for one, other in zip(*(programs(nodes, w) for w in ("trainer", "inference")), strict=True)
        ]
    assert run.returncode == 0 and all(ours) and sum(map(len, ours)) == 3
    assert until(lambda: not alive(sum(ours, [])), 30)
    lines = logged(tmp_path / "run")
    assert lines[0]["eval/all/avg_score"] < 0.3 and lines[-1]["eval/all/avg_score"] > 0.9
    assert {value for line in lines for name, value in line.items() if name.endswith("in_actor")} == {1}
    assert sum(line["tokens/engine"] for line in lines[1:]) > sum(line["tokens/sampled"] for line in lines[1:]) / 4
    assert (tmp_path / "died").exists() and not any(line["rollout/failed"] for line in lines[1:])


def test_an_actor_outlives_environments_that_freeze_and_crash(on_cluster, nodes, command, write_rows, tmp_path):
    rows = write_rows([{"prompt": "say", "fault": fault, "async": False} for fault in ("backtrack", "crash", "", "")])
    own = [f"environment.env_class={ENVS.parent}/commands/unruly.py:Unruly", f"data.train_data={rows}"]
    own += ["data.val_data=[]", "generator.env_timeout=2", "generator.n_samples_per_prompt=2"]
    own += ["trainer.placement={policy_num_gpus_per_node: 1, num_env_workers: 1}"]
    done = command("rl", *on_cluster, *own, "trainer.train_batch_size=4", "trainer.max_training_steps=1")
    assert done.returncode == 0 and "killed by SIGSEGV; it was in" in done.stderr, done.stderr
    counts = [logged(tmp_path / "run")[-1][f"episodes/Unruly/{key}"] for key in ("scored", "timeouts", "errors")]
    assert counts == [4, 2, 2]
    assert until(lambda: not any(programs(nodes, "-P")), 30)


def test_a_run_outlives_a_rank_an_engine_in_a_sync_and_a_node(on_cluster, nodes, configure, tmp_path):
    usual = ["trainer.max_training_steps=9", "trainer.ckpt_interval=2", "data.val_data=[]"]
    usual.append("trainer.policy.optimizer_config.lr=1e-3")  # so that there is something to learn to the end
    own = ["trainer.placement={policy_num_nodes: 2, policy_num_gpus_per_node: 1, cpus_per_worker: 1.5}"]
    own += ["generator.num_inference_engines=2", "generator.weight_sync_bucket_mb=0.02"]
    harms = {
        "step-3": lambda: programs(nodes, "trainer")[0][0].kill(),
        "sync": lambda: programs(nodes, "inference")[0][0].kill(),
        "step-7": nodes[2],
    }
    with (tmp_path / "said").open("w") as log:
        run = subprocess.Popen([sys.executable, "-c", PAUSING, *on_cluster, *usual, *own], cwd=tmp_path, stderr=log)
    seen = []
    try:
        while harms and run.poll() is None:
            until(lambda: run.poll() is not None or any((tmp_path / name).exists() for name in harms), 600)
            for name in [name for name in harms if (tmp_path / name).exists()]:
                seen += sum(programs(nodes, "trainer") + programs(nodes, "inference"), [])
                harms.pop(name)()
                (tmp_path / f"{name}.done").touch()
        run.wait(600)
    finally:
        run.kill()
    said = (tmp_path / "said").read_text()
    assert run.returncode == 0 and not harms and "Traceback" not in said and "take turns" in said, said
    assert re.search(r"policy rank \d was killed by SIGKILL", said) and "lost the engine" in said, said
    assert until(lambda: not alive(seen) and not any(programs(nodes, "trainer")), 30)

    unbroken, lines = train(configure(*usual, f"trainer.output_dir={tmp_path / 'unbroken'}")), logged(tmp_path / "run")
    assert [line["step"] for line in lines] == [*range(1, 10)] and said.count("\nrestart ") == 2, said
    assert all(line["policy/logprob_gap"] < 1e-4 and not line["rollout/failed"] for line in lines)
    folders = tmp_path / "run", unbroken.folder
    episodes = [pq.read_table(folder / "episodes", columns=["step", "origin", "token_ids"]) for folder in folders]
    weights = [load_file(folder / "export/model.safetensors") for folder in folders]
    assert episodes[0] == episodes[1]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)  # a tenth of what one step moves them


def test_a_notice_of_preemption_saves_though_it_reaches_every_process(on_cluster, nodes, start, tmp_path):
    own = ["trainer.placement.policy_num_gpus_per_node=1", "trainer.ckpt_interval=0", "trainer.max_training_steps=9999"]
    run, metrics = start("rl", *on_cluster, *own), tmp_path / "run/metrics.jsonl"
    until(lambda: run.poll() is not None or metrics.exists() and metrics.read_text().count("\n") > 2, 600)
    for process in (*sum(programs(nodes, "trainer") + programs(nodes, "inference"), []), run):
        process.send_signal(signal.SIGUSR1)
    said = run.communicate(timeout=120)[1]
    assert run.returncode == 143, said
    assert (tmp_path / f"run/checkpoints/global_step_{logged(tmp_path / 'run')[-1]['step']}").is_dir()
    assert until(lambda: not any(programs(nodes, "trainer") + programs(nodes, "inference")), 10)


def test_a_placement_that_cannot_fit_fails_before_anything_starts(on_cluster, command, tmp_path):
    done = command("rl", *on_cluster, "trainer.placement={policy_num_nodes: 2, policy_num_gpus_per_node: 2}")
    assert done.returncode == 1 and "needs 5 CPUs" in done.stderr and "the cluster has 4 CPUs" in done.stderr
    assert not (tmp_path / "run/logs").exists()


def test_preflight_on_a_cluster_of_its_own(arguments, start, tmp_path):
    own = ["trainer.placement={policy_num_gpus_per_node: 1, ref_num_gpus_per_node: 1, cpus_per_worker: 0.5}"]
    run, family = start("preflight", *arguments, *own, "trainer.algorithm.use_kl_loss=true"), set()
    deadline = time.monotonic() + 900
    while run.poll() is None and time.monotonic() < deadline:
        family |= set(psutil.Process(run.pid).children(recursive=True))
        time.sleep(0.5)
    printed, said = run.communicate(timeout=1)
    assert run.returncode == 0 and printed.count("\nok ") == 12 and "ref node 0: 0.5 CPUs" in printed, printed + said
    assert len(family) > 5 and until(lambda: not alive(family), 30)
    assert [path.name for path in tmp_path.iterdir()] == ["six.jsonl"]


def test_a_teacher_on_ranks_of_its_own(on_cluster, command, tiny_model, tmp_path):
    own = [f"trainer.teacher.model={tiny_model(seed=1)}", "trainer.max_training_steps=1", "data.val_data=[]"]
    own += ["trainer.placement={policy_num_gpus_per_node: 1, teacher_num_gpus_per_node: 1}"]
    done = command("rl", *on_cluster, *own)
    assert done.returncode == 0 and logged(tmp_path / "run")[-1]["opd/reverse_kl"] > 0.05, done.stderr
