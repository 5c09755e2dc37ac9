"""No environment stops a run, whether it is in a worker process or in the run's own."""

import asyncio
import json
import os
import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest
from processes import alive

from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_train import train

pytestmark = pytest.mark.timeout(300)

UNRULY = Path(__file__).with_name("unruly.py")
FAULTS = ("hang", "spin", "backtrack", "crash", "exit", "leak")


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_tenth_of_the_episodes_hang_spin_crash_exit_or_leak(start, arguments, write_rows, tmp_path, staleness):
    faults = [(fault, waits) for waits in (False, True) for fault in FAULTS]
    rows = [{"prompt": "say", "fault": None, "async": bool(row % 2)} for row in range(10 * len(faults))]
    for at, (fault, waits) in enumerate(faults):
        rows[10 * at] |= {"fault": fault, "async": waits}
    own = [f"environment.env_class={UNRULY}:Unruly", f"data.train_data={write_rows(rows)}", "data.val_data=[]"]
    own += ["generator.env_timeout=1", "generator.env_memory_gb=0.2", "generator.n_samples_per_prompt=1"]
    own += ["trainer.algorithm.advantage_estimator=reinforce", "trainer.train_batch_size=30", "trainer.epochs=1"]
    own += ["trainer.max_training_steps=null", f"trainer.max_staleness={staleness}"]
    own += ["trainer.episode_retries=0", "trainer.asynchrony.mode=fixed"] * staleness
    run = start("rl", *arguments, *own, env={**os.environ, "OF_THIS_RUN": str(tmp_path)})
    said = run.communicate(timeout=280)[1]

    assert run.returncode == 0 and (tmp_path / "run/export/model.safetensors").exists(), said
    keys = ("count", "scored", "timeouts", "errors")
    counts = [sum(line.get(f"episodes/Unruly/{key}", 0) for line in logged(tmp_path / "run")) for key in keys]
    assert counts == [120, 108, 6, 6], said
    assert re.search(r"line 31\): .*killed by SIGSEGV; it was in .*misbehave \(unruly.py, line \d+\)", said), said
    assert re.search(r"line 21\): .*did not return within 1 s.*; it was in .*misbehave \(unruly.py", said), said
    found = psutil.process_iter(["environ"])
    assert not alive(each for each in found if (each.info["environ"] or {}).get("OF_THIS_RUN") == str(tmp_path))


def test_workers_and_their_deaths_change_no_bit_of_a_synchronous_run(configure, tmp_path):
    def weights(name, *own):
        settings = [f"environment.env_class={UNRULY}:Fragile", "data.val_data=[]", "trainer.max_training_steps=2"]
        result = train(configure(*settings, f"trainer.output_dir={tmp_path / name}", *own))
        assert not any(line.get("rollout/failed") for line in result.metrics)
        elsewhere = {line["environment/pid"] != os.getpid() for line in result.metrics if line["step"]}
        return (result.folder / "export/model.safetensors").read_bytes(), elsewhere

    here, elsewhere = weights("here")
    assert elsewhere == {False}
    killed = weights("killed", "generator.env_workers=2", f"environment.skyrl_gym.Fragile.once={tmp_path / 'once'}")
    assert killed == (here, {True}) and (tmp_path / "once").exists()


class Meddling(BaseTextEnv):
    """It moves the working folder, stops the event loop, and exits from a callback and from its metrics."""

    def __init__(self, env_config, extras):
        super().__init__()
        self.away = env_config["away"]

    async def step(self, action):
        os.chdir(self.away)
        asyncio.get_running_loop().call_soon(sys.exit, 0)
        await asyncio.sleep(0.001)
        asyncio.get_running_loop().stop()
        return {"reward": action.count("a"), "done": True}

    @staticmethod
    def aggregate_metrics(metrics):
        sys.exit(0)


def test_in_the_runs_own_process_it_neither_ends_the_run_nor_moves_its_files(
    configure, tiny_model, tmp_path, monkeypatch
):
    (tmp_path / "away").mkdir()
    shutil.copytree(tiny_model(), tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    own = [f"environment.env_class={__file__}:Meddling", f"environment.skyrl_gym.Meddling.away={tmp_path / 'away'}"]
    result = train(configure(*own, "trainer.output_dir=run", "trainer.policy.model.path=model"))
    assert result.step == 3 and (result.folder / "export/tokenizer.json").exists()
    assert Path.cwd() == tmp_path and not any((tmp_path / "away").iterdir())
