import importlib.util
import threading

import pytest

from skyrl_train import train
from skyrl_train.error import ConfigError
from skyrl_train.tracking import services

KEY = "reward/avg_raw_reward"


def test_a_tracker_that_fails_or_hangs_never_stops_training(configure, monkeypatch, caplog):
    def fails(run, steps):
        next(steps)
        raise ConnectionError("the server is gone")

    monkeypatch.setattr("skyrl_train.setup.plan.check_trackers", lambda config: None)
    monkeypatch.setattr(services, "_SERVICES", {"wandb": fails, "mlflow": lambda run, steps: threading.Event().wait()})
    monkeypatch.setattr(services, "CLOSING_SECONDS", 0.1)
    assert train(configure("trainer.logger=[wandb, mlflow]")).step == 3
    assert "wandb failed, and the run goes on without it: the server is gone" in caplog.text
    assert "mlflow did not finish" in caplog.text


def test_a_tracker_that_is_not_installed_is_named_before_the_run(configure, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="extra 'wandb'"):
        train(configure("trainer.logger=wandb"))


@pytest.fixture
def resumed_run(configure, caplog):
    """Gives the folder and the rewards, by step, of a run that was resumed once."""

    def run(*settings):
        for steps in (2, 3):
            result = train(configure(*settings, "trainer.run_name=mine", f"trainer.max_training_steps={steps}"))
        assert "goes on without it" not in caplog.text
        return result.folder, {line["step"]: pytest.approx(line[KEY]) for line in result.metrics[1:]}

    return run


@pytest.mark.integrations
def test_tensorboard(resumed_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, rewards = resumed_run("trainer.logger=tensorboard")
    assert {
        event.step: event.value for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(KEY)
    } == rewards


@pytest.mark.integrations
def test_mlflow(resumed_run, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    monkeypatch.chdir(tmp_path)
    import mlflow

    _, rewards = resumed_run("trainer.logger=mlflow", "trainer.project_name=ours")
    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("ours").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["trainer.seed"]) == ("mine", "FINISHED", "0")
    assert {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, KEY)} == rewards


@pytest.mark.integrations
def test_weights_and_biases_offline(resumed_run, monkeypatch, tmp_path):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": tmp_path,
        "CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    folder, _ = resumed_run("trainer.logger=wandb", "trainer.project_name=our-project")
    logs = list((folder / "wandb").glob("offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1  # one id
    written = b"".join(log.read_bytes() for log in logs)
    assert KEY.encode() in written and b"our-project" in written
