import resource
import subprocess
import sys

import pytest
from conftest import ENVS

from skyrl_train import storage, train
from skyrl_train.entrypoints.preflight import CHECKS, run_preflight
from skyrl_train.error import ConfigError, Error
from skyrl_train.setup.plan import plan_episodes
from skyrl_train.setup.run import plan_run
from skyrl_train.weight_sync.memory import MemorySync


def test_it_passes_and_leaves_a_run_as_it_is(configure, capsys, tmp_path):
    config = configure("trainer.algorithm={preset: ppo, use_kl_loss: true}", "trainer.max_training_steps=1")
    train(config)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    capsys.readouterr()
    run_preflight(config)
    assert [line[8:].partition(":")[0] for line in capsys.readouterr().out.splitlines()[:-1]] == [*CHECKS]
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_it_finds_a_sync_that_does_nothing(configure, capsys, monkeypatch):
    publish = MemorySync.publish

    async def only_the_first(self, version):
        return await publish(self, version) if version == 0 else {}

    monkeypatch.setattr(MemorySync, "publish", only_the_first)
    monkeypatch.setattr("skyrl_train.inference_engines.native.engine.NativeEngine.sleep", lambda self: no_wait())
    with pytest.raises(Error, match="preflight failed: logprob gap$"):
        run_preflight(configure())
    assert "old weights" in capsys.readouterr().out


async def no_wait():
    pass


def test_it_names_each_failure_and_what_to_do(configure, capsys, monkeypatch, write_rows):
    monkeypatch.setattr(storage, "free_bytes", lambda path: 1000)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (64, 64))
    rows = write_rows([{"prompt": "a", "row": 0, "fault": "raise"}])
    with pytest.raises(Error, match="failed: disk space, open files, rollout. Not tried: update, sleep"):
        run_preflight(configure(f"data.train_data={rows}", f"environment.env_class={ENVS}:Faulty"))
    printed = capsys.readouterr().out
    assert all(CHECKS[name] in printed for name in ("disk space", "open files", "rollout")) and "the answer" in printed


def test_a_run_in_one_process_never_imports_ray(arguments):
    script = "import sys, skyrl_train as s; s.train(s.load_config(sys.argv[1:])); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()
    assert "torch" in imported and not {"ray", "megatron", "sglang", "vllm"} & set(imported)


def test_an_engine_elsewhere_is_asked_for_no_more_than_its_cache_holds(configure, monkeypatch):
    monkeypatch.setattr("skyrl_train.inference_engines.native.kv_cache.CPU_CACHE_BYTES", 100 * 256)
    config = configure("generator.kv_cache_tokens=null", "generator.num_inference_engines=2")
    assert plan_run(plan_episodes("rl", config))[0].rollout_config.generator.max_sequence_length == 100


@pytest.mark.parametrize(
    "settings, cause",
    [
        (["trainer.strategy=fsdp2", "trainer.policy.sequence_parallel_size=2"], "multiple of 2 ranks, and it has 1"),
        (["trainer.placement.policy_num_gpus_per_node=3", "trainer.policy.tensor_parallel_size=3"], "heads"),
        (["trainer.placement.num_env_workers=1"], "policy_num_gpus_per_node is not set"),
        (["trainer.strategy=tinker", "trainer.placement.policy_num_gpus_per_node=1"], "Tinker server"),
    ],
)
def test_a_placement_that_cannot_work_is_refused_before_it_is_tried(configure, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        train(configure(*settings))
