import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import time

import filelock
import pytest
from conftest import ENVS
from tiers import slow_except

from skyrl_train import train
from skyrl_train.error import CheckpointError
from skyrl_train.learners.torch_learner import TorchLearner


def outcome(folder):
    """The final weights, and every metric that is not a clock's."""
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    metrics = [
        {key: value for key, value in line.items() if not key.startswith(("timing", "perf", "sync/seconds"))}
        for line in lines
    ]
    return (folder / "export" / "model.safetensors").read_bytes(), metrics


def wait_for_step(process, step):
    for line in process.stderr:
        if line.startswith("step ") and int(line.split()[1].partition("/")[0]) >= step:
            return
    pytest.fail(f"the run ended before step {step}")


LONG = [
    f"environment.env_class={ENVS}:Chatty",
    "trainer.policy.optimizer_config.lr=1e-3",
    "trainer.max_training_steps=24",
    "trainer.ckpt_interval=2",
    "trainer.max_ckpts_to_keep=1",
    "trainer.eval_interval=3",
]


@pytest.mark.slow
def test_sigkill_at_any_moment_changes_nothing(arguments, configure, start, command, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as in this process
    unbroken = train(configure(*LONG, f"trainer.output_dir={tmp_path / 'unbroken'}"))
    kills, moments = 12, random.Random(12)
    for kill in range(kills):
        process = start("rl", *arguments, *LONG)
        wait_for_step(process, kill * 20 // kills // 2 * 2)  # an even step is being saved right now
        time.sleep(moments.choice([0, 0.002, 0.005, 0.01, 0.05, 0.1]))
        process.kill()
        process.wait()
    assert command("rl", *arguments, *LONG).returncode == 0
    assert outcome(tmp_path / "run") == outcome(unbroken.folder)


def test_ctrl_c_saves_and_exits(arguments, configure, start, tmp_path):
    process = start(
        "rl",
        *arguments,
        *LONG,
        "trainer.ckpt_interval=0",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for_step(process, 2)
    process.send_signal(signal.SIGINT)
    said = process.stderr.read()
    [checkpoint] = (tmp_path / "run" / "checkpoints").iterdir()
    assert process.wait() == 130 and f"saved up to {checkpoint}" in said and "Traceback" not in said
    assert not (tmp_path / "run" / "export").exists()
    unbroken = train(configure(*LONG, f"trainer.output_dir={tmp_path / 'unbroken'}"))
    assert outcome(train(configure(*LONG)).folder) == outcome(unbroken.folder)


@pytest.mark.parametrize(
    ("ending", "status"), slow_except([(signal.SIGTERM, 143), (signal.SIGINT, 130)], (signal.SIGTERM, 143))
)
def test_a_signal_that_also_ends_the_reader_of_the_log_still_saves(arguments, start, tmp_path, ending, status):
    process = start(
        "rl",
        *arguments,
        "trainer.max_training_steps=100000",
        "trainer.ckpt_interval=0",
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for_step(process, 1)
    process.stderr.close()  # as `tee` does when the whole job gets the signal
    process.send_signal(ending)
    assert process.wait(120) == status
    [checkpoint] = (tmp_path / "run" / "checkpoints").iterdir()
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert checkpoint.name == f"global_step_{last['step']}"


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGUSR1])
def test_a_run_from_python_outlives_its_reader_and_saves_on_a_hang_up_or_a_notice(
    configure, tmp_path, monkeypatch, ending
):
    def hanging_up(self, *arguments):
        if self.updates == 1:
            assert callable(signal.getsignal(ending))
            signal.raise_signal(ending)
        return forward_backward(self, *arguments)

    forward_backward, (reading, writing) = TorchLearner.forward_backward, os.pipe()
    monkeypatch.setattr(TorchLearner, "forward_backward", hanging_up)
    os.close(reading)
    before = signal.signal(ending, signal.SIG_DFL)  # the tests may run under nohup
    try:
        with open(writing, "w") as closed, contextlib.redirect_stderr(closed), pytest.raises(KeyboardInterrupt):
            train(configure("trainer.max_training_steps=100000", "trainer.ckpt_interval=0"))
    finally:
        signal.signal(ending, before)
    assert any((tmp_path / "run" / "checkpoints").iterdir())


def test_a_resumed_run_trains_each_remaining_row_once(configure, tmp_path):
    noting = [f"environment.env_class={ENVS}:Noting", f"environment.skyrl_gym.Noting.notes={tmp_path / 'notes'}"]
    for steps in (1, 3, 3):
        train(configure(*noting, "data.val_data=[]", f"trainer.max_training_steps={steps}"))
    assert sorted((tmp_path / "notes").read_text().split()) == sorted("012345" * 8)


def test_from_path_branches_off_and_then_resumes_itself(configure, tmp_path):
    whole = train(configure("trainer.ckpt_interval=1", "trainer.max_ckpts_to_keep=-1"))
    branch = ["trainer.resume_mode=from_path", f"trainer.resume_path={whole.folder}/checkpoints/global_step_1"]
    for steps in (2, 3):
        result = train(
            configure(*branch, f"trainer.output_dir={tmp_path / 'branch'}", f"trainer.max_training_steps={steps}")
        )
    assert outcome(result.folder)[0] == outcome(whole.folder)[0]
    with pytest.raises(CheckpointError, match="would overwrite"):
        train(configure(*branch))


def test_a_folder_is_never_started_afresh_over_a_run(configure, write_rows, tmp_path, caplog):
    before = outcome(train(configure()).folder)
    other_rows = write_rows([{"prompt": "other", "row": 0}])
    for change, message in {
        "trainer.resume_mode=none": "holds checkpoints",
        "trainer.seed=1": "trainer.seed was 0",
        f"data.train_data={other_rows}": "other rows",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            train(configure(change))
    with filelock.FileLock(tmp_path / "run" / ".lock"), pytest.raises(CheckpointError, match="another process"):
        train(configure())
    train(configure("trainer.policy.optimizer_config.lr=0.5"))
    assert "lr was 0.01 up to step 3" in caplog.text

    [shards] = tmp_path.glob("run/checkpoints/global_step_3/policy/*.safetensors")
    shards.write_bytes(b"damaged")
    with pytest.raises(CheckpointError, match=f"cannot read {shards}"):
        train(configure())
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    with pytest.raises(CheckpointError, match="holds a trained model"):
        train(configure())
    assert outcome(tmp_path / "run") == before


def test_a_users_own_files_are_not_overwritten(configure, tmp_path):
    (tmp_path / "config.toml").write_text("# mine")
    with pytest.raises(CheckpointError, match="not a run folder"):
        train(configure(f"trainer.output_dir={tmp_path}"))
    assert (tmp_path / "config.toml").read_text() == "# mine"
