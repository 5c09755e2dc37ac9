"""What a run does when it loses its learners, with the learner in this process. tests/scale loses real ones."""

import signal
import threading
from dataclasses import replace
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from skyrl_train import sft, train
from skyrl_train.checkpoints import tensors
from skyrl_train.entrypoints import training
from skyrl_train.error import CheckpointError, EnginesLost, LearnerLost
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.setup.run import Resources


@pytest.fixture
def restarts(monkeypatch):
    """Has a run take itself to be on Ray. Gives a list with an entry for each restart."""
    restarts, settle_run = [], training.settle_run
    ray = SimpleNamespace(restart=lambda: restarts.append(None))
    monkeypatch.setattr(training, "settle_run", lambda *given: (settle_run(*given)[0], Resources(ray=ray)))
    return restarts


@pytest.fixture
def lose_at(monkeypatch):
    """Loses the learner in the middle of these optimizer steps, which are counted over all restarts."""

    def lose_at(*counts, first=lambda: None):
        calls, optim_step = iter(range(1, 100)), TorchLearner.optim_step

        def losing(self, lr):
            norm = optim_step(self, lr)
            if next(calls) in counts:
                first()
                raise LearnerLost("rank 1 was killed")
            return norm

        monkeypatch.setattr(TorchLearner, "optim_step", losing)

    return lose_at


def weights(run):
    return (run.folder / "export/model.safetensors").read_bytes()


@pytest.mark.parametrize("command", [train, sft])
def test_it_ends_as_an_unbroken_run_does(configure, restarts, lose_at, write_rows, tmp_path, command):
    usual = ["trainer.max_training_steps=8", "trainer.ckpt_interval=2", "data.val_data=[]"]
    if command is sft:
        usual.append(f"data.train_data={write_rows([{'prompt': 'q', 'completion': each} for each in 'abcde'])}")
    unbroken = command(configure(*usual, f"trainer.output_dir={tmp_path / 'unbroken'}"))
    lose_at(2, 6, 9, 13)  # before any checkpoint, and then after each
    run = command(configure(*usual))
    assert len(restarts) == 4 and weights(run) == weights(unbroken)
    assert [line["policy/loss"] for line in run.metrics] == [line["policy/loss"] for line in unbroken.metrics]
    assert [line["step"] for line in run.metrics if "run/restarted" in line] == [1, 3, 5, 7]


def test_an_asynchronous_run_trains_each_prompt_once(configure, restarts, lose_at, write_rows):
    rows = write_rows([{"prompt": f"say {row}", "row": row} for row in range(12)])
    own = ["trainer.max_staleness=2", "trainer.epochs=1", "trainer.max_training_steps=null", "trainer.ckpt_interval=2"]
    lose_at(4, 7)
    run = train(configure(*own, f"data.train_data={rows}", "data.val_data=[]"))
    origins = pq.read_table(run.folder / "episodes")["origin"].to_pylist()
    assert len(restarts) == 2 and len(set(origins)) == 12 and {origins.count(each) for each in origins} == {8}


def test_restarts_that_reach_no_checkpoint_have_a_limit(configure, restarts, lose_at, caplog):
    lose_at(*range(1, 100))
    with pytest.raises(LearnerLost, match="rank 1 was killed"):
        train(configure("data.val_data=[]"))
    assert len(restarts) == 3 and "max_restarts" in caplog.text


def test_a_signal_that_ends_the_ranks_too_is_no_reason_to_restart(configure, restarts, lose_at):
    def end_the_job():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        threading.Event().wait(1)

    lose_at(2, first=end_the_job)
    with pytest.raises(KeyboardInterrupt):
        train(configure("data.val_data=[]"))
    assert not restarts


def test_lost_engines_cost_no_step(configure, restarts, monkeypatch, tmp_path):
    start_sampling, steps = training.start_sampling, []

    def check():
        if len(steps) == 2 and not restarts:
            raise EnginesLost("no engine is left")

    def checked(*given):
        return lambda policy: replace(start_sampling(*given)(policy), check=check)

    unbroken = train(configure("data.val_data=[]", f"trainer.output_dir={tmp_path / 'unbroken'}"))
    monkeypatch.setattr(training, "start_sampling", checked)
    run = train(configure("data.val_data=[]"), callbacks=[lambda metrics: steps.append(metrics["step"])])
    assert len(restarts) == 1 and steps == [1, 2, 3] and weights(run) == weights(unbroken)


def test_training_goes_on_during_a_write_and_stops_when_that_fails(configure, monkeypatch, tmp_path):
    write_files, further = tensors.write_files, threading.Event()

    def failing(folder, *given):
        if folder.parent.name != ".global_step_2.partial":
            return write_files(folder, *given)
        assert further.wait(200)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tensors, "write_files", failing)
    config = configure("data.val_data=[]", "trainer.ckpt_interval=2", "trainer.max_training_steps=9")
    with pytest.raises(CheckpointError, match="global_step_2: No space left"):
        train(config, callbacks=[lambda metrics: further.set() if metrics["step"] == 3 else None])
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["global_step_4"]
