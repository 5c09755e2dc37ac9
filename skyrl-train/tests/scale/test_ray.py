"""Runs on a real Ray cluster of two nodes, and on one that a run starts itself."""

import json
import shutil
import subprocess
import sys
import time

import cluster
import psutil
import pytest
from conftest import ENVS
from processes import alive, under, until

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


@pytest.fixture(scope="module")
def nodes():
    with cluster.two_nodes(cpus=2) as (address, nodes):
        yield address, nodes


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


def test_a_killed_rank_ends_the_run_with_the_cause(on_cluster, nodes, start, tmp_path):
    shared = ["trainer.placement={policy_num_gpus_per_node: 2, colocate_all: true}", "trainer.ckpt_interval=2"]
    run = start("rl", *on_cluster, *shared, "trainer.max_training_steps=9999")
    until(lambda: run.poll() is not None or (tmp_path / "run/checkpoints/global_step_2").exists(), 600)
    ranks, engines = (sum(programs(nodes, word), []) for word in ("trainer", "inference"))
    assert (len(ranks), len(engines)) == (2, 1), run.communicate()[1]
    next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
    said = run.communicate(timeout=60)[1]
    assert run.returncode == 1 and "error: policy rank 1 was killed by SIGKILL" in said and "Traceback" not in said
    assert "the same command goes on from there" in said and "take turns" in said
    assert until(lambda: not alive([*ranks, *engines]), 10)
    assert max(line["policy/logprob_gap"] for line in logged(tmp_path / "run")[1:]) < 1e-4


def test_sigterm_saves(on_cluster, nodes, start, tmp_path):
    own = ["trainer.placement.policy_num_gpus_per_node=1", "trainer.ckpt_interval=0", "trainer.max_training_steps=9999"]
    run, metrics = start("rl", *on_cluster, *own), tmp_path / "run/metrics.jsonl"
    until(lambda: run.poll() is not None or metrics.exists() and metrics.read_text().count("\n") > 2, 600)
    run.terminate()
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
