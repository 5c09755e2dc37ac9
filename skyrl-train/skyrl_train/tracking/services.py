"""Weights & Biases, TensorBoard and MLflow. Each runs on a thread of its own, so none can stop or slow a run."""

import importlib.util
import json
import logging
import queue
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skyrl_train import storage
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.files import stored_settings
from skyrl_train.config.trees import flatten
from skyrl_train.error import ConfigError

logger = logging.getLogger(__name__)

CLOSING_SECONDS = 60.0
FORMAT_VERSION = 1  # of <tracker>.json

type Steps = Iterator[tuple[int, Mapping[str, float]]]


@dataclass(frozen=True)
class _Run:
    config: SkyRLConfig
    folder: Path
    resumed_at: int | None

    @property
    def name(self) -> str:
        return self.config.trainer.run_name or self.folder.resolve().name

    def id_in(self, service: str, new: Callable[[], str]) -> str:
        """The run's id in a tracker. A resumed run goes on in the tracker's run that it began."""
        path = self.folder / f"{service}.json"
        if self.resumed_at is None or not path.exists():
            storage.write_file(path, json.dumps({"format_version": FORMAT_VERSION, "id": new()}))
        return json.loads(path.read_bytes())["id"]


def _to_wandb(run: _Run, steps: Steps) -> None:
    import wandb

    settings = wandb.Settings(console="off")  # it would take over the streams that the progress bar draws on
    with wandb.init(
        project=run.config.trainer.project_name,
        name=run.name,
        id=run.id_in("wandb", lambda: uuid.uuid4().hex),
        resume="allow",
        dir=run.folder,
        config=stored_settings(run.config),
        settings=settings,
    ) as remote:
        for step, metrics in steps:
            remote.log(dict(metrics), step=step, commit=True)


def _to_tensorboard(run: _Run, steps: Steps) -> None:
    from torch.utils.tensorboard import SummaryWriter

    repeated_from = 0 if run.resumed_at is None else run.resumed_at + 1
    with SummaryWriter(str(run.folder / "tensorboard"), purge_step=repeated_from) as writer:
        for step, metrics in steps:
            for key, value in metrics.items():
                writer.add_scalar(key, value, step)
            writer.flush()


def _to_mlflow(run: _Run, steps: Steps) -> None:
    import mlflow

    client, project = mlflow.MlflowClient(), run.config.trainer.project_name

    def create() -> str:
        found = client.get_experiment_by_name(project)
        created = client.create_run(
            found.experiment_id if found else client.create_experiment(project), run_name=run.name
        )
        for key, value in flatten(stored_settings(run.config)).items():
            client.log_param(created.info.run_id, _mlflow_name(key), value)
        return created.info.run_id

    run_id = run.id_in("mlflow", create)
    for step, metrics in steps:
        mlflow.log_metrics({_mlflow_name(key): value for key, value in metrics.items()}, step, run_id=run_id)
    client.set_terminated(run_id)


def _mlflow_name(key: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", key)


_SERVICES: dict[str, Callable[[_Run, Steps], None]] = {
    "wandb": _to_wandb,
    "tensorboard": _to_tensorboard,
    "mlflow": _to_mlflow,
}


def check_trackers(config: SkyRLConfig) -> None:
    for name in config.trainer.logger:
        if name in _SERVICES and importlib.util.find_spec(name) is None:
            raise ConfigError(f"trainer.logger: {name} is not installed; install skyrl-train's extra '{name}'")


class Service:
    def __init__(self, name: str, run: _Run) -> None:
        self._name, self._steps = name, queue.SimpleQueue[Any]()
        self._thread = threading.Thread(target=self._serve, args=(run,), name=f"skyrl-train {name}", daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            self._steps.put((step, metrics))

    def close(self) -> None:
        self._steps.put(None)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            logger.warning("%s did not finish in %g s; metrics.jsonl has every step", self._name, CLOSING_SECONDS)

    def _serve(self, run: _Run) -> None:
        try:
            _SERVICES[self._name](run, iter(self._steps.get, None))
        except Exception as error:
            logger.warning("%s failed, and the run goes on without it: %s", self._name, str(error) or repr(error))


def start_services(config: SkyRLConfig, folder: Path, resumed_at: int | None) -> list[Service]:
    run = _Run(config, folder, resumed_at)
    return [Service(name, run) for name in dict.fromkeys(config.trainer.logger) if name in _SERVICES]
