"""The parts of a run, wherever the config puts them."""

import contextlib
import functools
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from skyrl_train.assembly.engine_choices import check_engines
from skyrl_train.assembly.engines import Engines, connect
from skyrl_train.assembly.learner_choices import agree_on_nccl, check_installed, check_ranks, is_plain, learner_maker
from skyrl_train.assembly.memory_check import fit_on_gpus
from skyrl_train.assembly.parts import Parts
from skyrl_train.assembly.plan import MakeGenerator, Plan
from skyrl_train.assembly.remote_learners import RemoteLearners
from skyrl_train.assembly.roles import roles_of
from skyrl_train.blocking import run_blocking
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.schema import in_process
from skyrl_train.error import ConfigError
from skyrl_train.generators.base import GeneratorInterface
from skyrl_train.inference_engines.base import InferenceEngine
from skyrl_train.learners.remote.learner import RemoteLearner
from skyrl_train.learners.remote.ranks import join_ranks
from skyrl_train.models.cost import peak_memory_gb
from skyrl_train.placement.follower import Follower
from skyrl_train.placement.launcher import Launcher
from skyrl_train.placement.layout import Layout
from skyrl_train.placement.local import LocalLauncher
from skyrl_train.serving import api_key
from skyrl_train.weight_sync.base import WeightSync
from skyrl_train.weight_sync.sender import Sender

if TYPE_CHECKING:
    from skyrl_train.placement.ray_launcher import RayLauncher

logger = logging.getLogger(__name__)


def check_placement(parts: Parts, command: str) -> Layout | None:
    """All that can be refused without starting anything. Gives what the run would ask of Ray."""
    config, placement = parts.config, parts.config.trainer.placement
    roles, layout = roles_of(config, command), None
    if command == "rl":
        check_engines(parts)
        if placement.trainer_url is not None and not config.generator.remote_inference_engine_urls:
            raise ConfigError("trainer.placement.trainer_url needs generator.remote_inference_engine_urls")
    if placement.on_ray:
        layout = Layout(config, roles, samples=command == "rl")
        for group in layout.groups:
            for role in group.roles:
                check_ranks(parts, role, group.ranks)
    elif placement.trainer_url is None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ConfigError(f"`{command}` is one process; under torchrun, start `skyrl-train trainer` instead")
        for role in roles:
            check_ranks(parts, role, 1)
    return layout


class PlacedParts:
    """Making it starts every other process. `held` ends them."""

    def __init__(self, plan: Plan[Any], parts: Parts, folder: Path, held: contextlib.ExitStack) -> None:
        self._parts, self._folder, config = parts, folder, parts.config
        command = plan.command
        self._ray: RayLauncher | None = None
        self._launcher: Launcher | None = None
        self._engines: Engines | None = None
        self._remote, self._held = None, held
        self.layout = check_placement(parts, command)
        if self.layout is not None:
            self._ray = self._reserve(self.layout, held)
            check_placement(parts, command)  # again, now that the hardware is known
        fit_on_gpus(plan, parts)
        if self._ray is not None and self.layout is not None:
            self._remote = RemoteLearners(parts, folder, held)
            for group in self.layout.groups:
                self._remote.start(self._ray, group)
        elif (url := config.trainer.placement.trainer_url) is not None:
            self._remote = RemoteLearners(parts, folder, held)
            self._remote.find(url, roles_of(config, command))
            check_placement(parts, command)  # likewise
        if command == "rl" and not in_process(config):
            self._launcher = self._ray or held.enter_context(LocalLauncher(config, folder / "logs"))
            # An engine sizes its cache by the GPU's free memory, which a learner there must have stopped taking.
            if parts.device.type == "cpu" or not self._launcher.colocated:
                self._launched()
        learners = self._remote or self._own_learners(held)
        self.learner, self.reference, self.critic = learners.learner, learners.reference, learners.critic

    def engine(self, learner: Any) -> InferenceEngine:
        return self._parts.engine() if self._launcher is None else self._launched().engine()

    def weight_sync(self, learner: Any, engine: Any) -> WeightSync:
        if self._launcher is None:
            return self._parts.weight_sync(learner, engine)
        send = learner.send if isinstance(learner, RemoteLearner) else Sender(learner, True)
        engines, generator = self._launched(), self._parts.config.generator
        sync = engines.weight_sync(send, self._folder.absolute() / ".weights")
        if generator.backend != "native" and engines.method != "adapter" and not generator.remote_inference_engine_urls:
            run_blocking(sync.verify(0))  # both hold the model's own weights, so a resumed run's first sync must show
        return sync

    def generator(self, make: MakeGenerator, engine: Any) -> GeneratorInterface:
        if self._ray is None or self.layout is None or not self.layout.env_workers:
            return self._parts.generator(make, engine)
        from skyrl_train.placement.env_workers import EnvWorkers

        config = self._parts.playing_config
        key = api_key() if config.generator.remote_inference_engine_urls else self._ray.key
        return EnvWorkers(self._ray, self.layout.env_workers, config, functools.partial(_player, make, key), engine)

    def check(self) -> None:
        """Raises `LearnerLost` if a rank has gone."""
        if self._remote is not None:
            self._remote.check()

    def peak_memory_gb(self) -> float:
        return peak_memory_gb(self._parts.device) if self._remote is None else self._remote.peak_memory_gb()

    def _launched(self) -> Engines:
        assert self._launcher is not None
        if self._engines is None:
            self._engines = self._held.enter_context(contextlib.closing(Engines(self._parts, self._launcher)))
        return self._engines

    def _reserve(self, layout: Layout, held: contextlib.ExitStack) -> "RayLauncher":
        from skyrl_train.placement.ray_cluster import ray_cluster

        trainer = self._parts.config.trainer
        held.enter_context(ray_cluster(trainer.placement.ray_address))
        from skyrl_train.placement.ray_launcher import RayLauncher

        launcher = RayLauncher(trainer, layout, self._folder / "logs", held)
        self._parts.compute_on(torch.device("cuda" if launcher.gpus else "cpu"), capacity=launcher.gpu_bytes())
        shared = "; the engines take turns with the policy" if layout.colocated else ""
        logger.info("on Ray: %s%s", layout.describe(gpus=launcher.gpus), shared)
        return launcher

    def _own_learners(self, held: contextlib.ExitStack) -> Any:
        config = self._parts.config
        check_installed(config)
        agree_on_nccl(config)
        if not is_plain(config, 1) and not dist.is_initialized():
            join_ranks(self._parts.device, config.trainer.placement.call_timeout)
            held.callback(dist.destroy_process_group)
        return learner_maker(self._parts, 1)


def _player(make: MakeGenerator, key: str | None, config: SkyRLConfig) -> tuple[GeneratorInterface, Follower]:
    """Runs in an environment worker."""
    parts = Parts(config)
    parts.limit_context(config.generator.max_sequence_length)
    sampler = Follower(lambda urls: connect(parts, urls, key), parts.chat.end_ids)
    return make(config, parts.chat.tokenizer, sampler), sampler
