"""A run's learners in other processes: started on Ray, or found at a URL."""

import contextlib
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any

import torch

from skyrl_train.assembly.learner_choices import learner_settings
from skyrl_train.assembly.parts import Parts
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.files import to_toml
from skyrl_train.config.placement import Role
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.remote.connection import Connection
from skyrl_train.learners.remote.learner import RemoteLearner
from skyrl_train.models.cost import Cost
from skyrl_train.models.loading import skeleton
from skyrl_train.placement.launcher import Command
from skyrl_train.placement.layout import RankGroup
from skyrl_train.placement.user_code import Installed
from skyrl_train.serving import KEY_VARIABLE, api_key

if TYPE_CHECKING:
    from skyrl_train.placement.ray_launcher import RayLauncher


class RemoteLearners:
    """Each group of ranks loads its models in the background, while the others and the engines do."""

    def __init__(self, parts: Parts, folder: Path, held: contextlib.ExitStack) -> None:
        self._parts, self._folder, self._held = parts, folder, held
        self._placement, self._cost = parts.config.trainer.placement, Cost.of(skeleton(parts.model.config))
        self._groups: dict[Role, tuple[Connection, Future[None]]] = {}

    def start(self, launcher: "RayLauncher", group: RankGroup) -> None:
        started = launcher.start_ranks(group, lambda code: _command(self._parts.config, code, launcher.key))
        self._open(Connection(started.url, launcher.key, self._placement.call_timeout, started.ended), group.roles)

    def find(self, url: str, roles: Sequence[Role]) -> None:
        """The trainer's hardware decides what `auto` means here."""
        connection = Connection(url, api_key(), self._placement.call_timeout)
        about = connection.wait_until_up(self._placement.start_timeout)
        self._parts.compute_on(torch.device(about["device"]), getattr(torch, about["dtype"]))
        self._open(connection, roles)

    def learner(self, optimizer: OptimizerConfig | None = None) -> RemoteLearner:
        return self._ready("policy")

    def reference(self, learner: Any) -> RemoteLearner:
        return self._ready("ref")

    def critic(self) -> RemoteLearner:
        return self._ready("critic")

    def check(self) -> None:
        for connection, _ in self._groups.values():
            connection.check()

    def peak_memory_gb(self) -> float:
        return self._groups["policy"][0].peak_memory_gb

    def _open(self, connection: Connection, roles: Sequence[Role]) -> None:
        def load() -> None:
            try:
                connection.wait_until_up(self._placement.start_timeout)
                with tempfile.NamedTemporaryFile(prefix=".seen-", dir=self._folder.absolute()) as marker:
                    settings = learner_settings(self._parts.config)
                    connection.call("open", roles=[*roles], settings=settings, marker=marker.name)
                loaded.set_result(None)
            except Exception as error:
                loaded.set_exception(error)

        loaded: Future[None] = Future()
        self._held.callback(connection.close)
        self._groups |= dict.fromkeys(roles, (connection, loaded))
        Thread(target=load, daemon=True).start()

    def _ready(self, role: Role) -> RemoteLearner:
        connection, loaded = self._groups[role]
        loaded.result()  # each of its steps has a deadline
        return RemoteLearner(connection, role, self._cost)


def _command(config: SkyRLConfig, code: Installed, key: str) -> Command:
    trainer = config.trainer.model_copy(update={"plugins": tuple(map(code.locate, config.trainer.plugins))})
    return Command(
        ["{python}", "-m", "skyrl_train", "trainer", "@{folder}/config.toml", "--host", "{host}", "--port", "{port}"],
        {KEY_VARIABLE: key, **({"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if trainer.strategy == "megatron" else {})},
        {"config.toml": to_toml(config.model_copy(update={"trainer": trainer}), "trainer")},
    )
