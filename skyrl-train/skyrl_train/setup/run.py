"""Sets up a training run, in four steps: `check_run`, `settle_run`, `start_learners` and `start_sampling`.

The first two refuse all that can be refused without loading a weight, and freeze the context. The last two return at
once, so that ranks and engines load side by side; each gives a function that waits for what it started.
"""

import contextlib
import functools
import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from skyrl_train.algorithms.estimators import ESTIMATORS
from skyrl_train.algorithms.policy_loss import POLICY_LOSSES
from skyrl_train.cancellation import run_blocking
from skyrl_train.checkpoints.folders import refuse_if_running
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.placement import Role
from skyrl_train.config.schema import in_process
from skyrl_train.error import ConfigError
from skyrl_train.generators.base import GeneratorInterface
from skyrl_train.inference_engines.base import InferenceEngine
from skyrl_train.inference_engines.remote.router import Router
from skyrl_train.inference_engines.tinker_engine import TinkerEngine
from skyrl_train.learners.remote.client import Connection, RemoteLearner
from skyrl_train.learners.remote.ranks import join_ranks
from skyrl_train.learners.remote.share_files import SHARES_FOLDER
from skyrl_train.learners.way_probe import choose_way
from skyrl_train.methods.policy_update import correction_of
from skyrl_train.models.cost import peak_memory_gb
from skyrl_train.models.hardware import can_use_gpu
from skyrl_train.models.matmul import has_bfloat16
from skyrl_train.models.tinker_service import TinkerService
from skyrl_train.placement.launcher import LocalLauncher
from skyrl_train.placement.layout import ClusterLayout
from skyrl_train.serving import api_key
from skyrl_train.setup.context import Models, RunContext, hardware_of, make_context, open_models, own_hardware, roles_of
from skyrl_train.setup.engines import (
    Engines,
    build_memory_sync,
    build_native_engine,
    check_engines,
    check_launch,
    connect,
    engine_urls,
)
from skyrl_train.setup.learners import build_learners, check_ranks, prepare_process, strategy_of
from skyrl_train.setup.memory_check import fit_on_gpus
from skyrl_train.setup.plan import MakeGenerator, Plan
from skyrl_train.setup.remote_learners import build_on_tinker, check_tinker, load_on_ranks, start_ranks
from skyrl_train.setup.teachers import check_teachers
from skyrl_train.weight_sync.base import WeightSync
from skyrl_train.weight_sync.memory import MemorySync
from skyrl_train.weight_sync.sender import Sender

if TYPE_CHECKING:
    from skyrl_train.placement.env_workers import RouterClient
    from skyrl_train.placement.ray_launcher import RayLauncher

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resources:
    """Where the learners will run. With none of the last three, that is this process."""

    layout: ClusterLayout | None = None  # what the run asks of Ray
    ray: "RayLauncher | None" = None
    trainer: Connection | None = None  # at trainer.placement.trainer_url
    tinker: TinkerService | None = None


@dataclass(frozen=True)
class Learners:
    by_role: Mapping[Role, Any]
    device: torch.device
    connections: Sequence[Connection] = ()  # to their ranks, the policy's first

    def check(self) -> None:
        """Raises `LearnerLost` if a rank has gone."""
        for connection in self.connections:
            connection.check()

    def peak_memory_gb(self) -> float:
        return self.connections[0].peak_memory_gb if self.connections else peak_memory_gb(self.device)


@dataclass(frozen=True)
class Sampling:
    engine: InferenceEngine
    weight_sync: WeightSync
    generator: GeneratorInterface
    check: Callable[[], None] = lambda: None  # raises `EnginesLost` if it is time to start them again


def check_run(plan: Plan[Any]) -> tuple[Models, ClusterLayout | None]:
    """Refuses what no hardware could run. Returns the models, and what the run asks of Ray."""
    config, command, placement = plan.config, plan.command, plan.config.trainer.placement
    if command == "rl":
        _check_algorithm(config)
    if config.trainer.strategy == "tinker":
        check_tinker(config, command)
        return open_models(config, roles_of(config, command)), None
    models, layout = open_models(config, roles := roles_of(config, command)), None
    if command == "rl" and not engine_urls(config) and placement.trainer_url is not None:
        raise ConfigError("trainer.placement.trainer_url needs generator.remote_inference_engine_urls")
    if placement.on_ray:
        layout = ClusterLayout(config, roles, samples=command == "rl")
        for group in layout.groups:
            for role in group.roles:
                check_ranks(config, models, role, group.ranks)
    elif placement.trainer_url is None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ConfigError(f"`{command}` is one process; under torchrun, start `skyrl-train trainer` instead")
        for role in roles:
            check_ranks(config, models, role, 1)
    describe_ways(config, models)  # which refuses a model that is not causal
    return models, layout


def describe_ways(config: SkyRLConfig, models: Models) -> list[str]:
    """Says how each model is run, where that differs from the policy."""
    ways = {role: choose_way(source.config, config.trainer.prefix_sharing) for role, source in models.items()}
    return [f"the {role}'s way is {way}" for role, way in ways.items() if role == "policy" or way != ways["policy"]]


def settle_run(
    plan: Plan[Any], models: Models, layout: ClusterLayout | None, folder: Path, held: contextlib.ExitStack
) -> tuple[RunContext, Resources]:
    """Reserves the run's hardware, which `held` gives back, and fits the run to it. Nothing is written in `folder`."""
    config, placement = plan.config, plan.config.trainer.placement
    if plan.command == "rl":
        check_launch(config)
    for line in () if config.trainer.strategy == "tinker" else describe_ways(config, models):
        logger.info("%s", line)
    resources, served = Resources(), None
    if config.trainer.strategy == "tinker":
        service = TinkerService(config.trainer.tinker, str(config.trainer.policy.model.path))
        resources = Resources(tinker=held.enter_context(contextlib.closing(service)))
        hardware, served = own_hardware(config), service.context_length()
    elif layout is not None:
        resources = Resources(layout, ray := _reserve_on_ray(config, layout, folder, held))
        hardware = hardware_of(config, torch.device("cuda" if ray.gpus else "cpu"), capacity=ray.gpu_bytes())
    elif placement.trainer_url is not None:
        connection = Connection(placement.trainer_url, api_key(), placement.call_timeout)
        resources = Resources(trainer=held.enter_context(contextlib.closing(connection)))
        about = connection.wait_until_up(placement.start_timeout)  # the trainer's hardware decides what `auto` means
        hardware = hardware_of(config, torch.device(about["device"]), getattr(torch, about["dtype"]))
    else:
        hardware = own_hardware(config)
        if hardware.device.type == "cpu" and config.trainer.dtype == "auto" and has_bfloat16():
            logger.info(
                "this processor multiplies faster in bfloat16; trainer.dtype=bfloat16 trades precision for that"
            )
    context = _check_with_hardware(plan, make_context(config, models, hardware, served))
    started_by_us = resources.tinker is None and resources.trainer is None
    return fit_on_gpus(plan, context) if started_by_us else context, resources


def plan_run(plan: Plan[Any]) -> tuple[RunContext, ClusterLayout | None]:
    """Does the checks of `check_run` and `settle_run` for a dry run.

    It asks no server, and the GPUs that the config wants need not be here.
    """
    config, trainer = plan.config, plan.config.trainer
    models, layout = check_run(plan)
    if (trainer.device == "cuda" or trainer.gpu_memory_gb is not None) and not can_use_gpu():
        hardware = hardware_of(config, torch.device("cuda"))
    else:
        hardware = own_hardware(config)
        if plan.command == "rl":
            check_launch(config)
    return _check_with_hardware(plan, make_context(config, models, hardware)), layout


def start_learners(
    context: RunContext, resources: Resources, folder: Path, held: contextlib.ExitStack
) -> Callable[[], Learners]:
    config, roles, device = context.config, [*context.models], context.device
    if (tinker := resources.tinker) is not None:
        return lambda: Learners(build_on_tinker(context, tinker), device)
    if resources.ray is not None and resources.layout is not None:
        groups = {start_ranks(config, resources.ray, group, held): [*group.roles] for group in resources.layout.groups}
    elif resources.trainer is not None:
        groups = {resources.trainer: roles}
    else:
        prepare_process(config)
        if strategy_of(config, 1) != "plain" and not dist.is_initialized():
            join_ranks(device, config.trainer.placement.call_timeout)
            held.callback(dist.destroy_process_group)
        return lambda: Learners(build_learners(context, roles), device)
    shutil.rmtree(folder / SHARES_FOLDER, ignore_errors=True)  # what a killed run left
    held.callback(shutil.rmtree, folder / SHARES_FOLDER, ignore_errors=True)
    loading = [load_on_ranks(context, connection, theirs, folder) for connection, theirs in groups.items()]
    return lambda: Learners(dict(pair for ranks in loading for pair in ranks.result().items()), device, [*groups])


def start_sampling(
    plan: Plan[Any], context: RunContext, resources: Resources, folder: Path, held: contextlib.ExitStack
) -> Callable[[Any], Sampling]:
    """Starts the engines, and returns a function that waits for them.

    That function takes the policy's learner, once all the learners have loaded.
    """
    config, generator = context.config, context.config.generator
    if resources.tinker is not None or in_process(config):
        return functools.partial(_sampling_in_process, plan, context, resources.tinker)
    launcher = resources.ray or held.enter_context(LocalLauncher(config, folder / "logs"))
    launch = functools.cache(lambda: held.enter_context(contextlib.closing(Engines(context, launcher))))
    # An engine sizes its cache by the GPU's free memory, so one on a learner's GPU waits for that to load.
    if context.device.type == "cpu" or not launcher.colocated:
        launch()

    def wait(policy: Any) -> Sampling:
        engines = launch()
        router = engines.engine()
        send = policy.send if isinstance(policy, RemoteLearner) else Sender(policy, True)
        sync = engines.weight_sync(send, folder.absolute() / ".weights")
        if generator.backend != "native" and engines.method != "adapter" and not generator.remote_inference_engine_urls:
            run_blocking(sync.verify(0))  # both hold the model's own weights, so a resumed run's first sync must show
        limited = replace(context, engine_limit=engines.limit)
        return Sampling(router, sync, _build_generator(plan, limited, resources, router), engines.check)

    return wait


def _sampling_in_process(plan: Plan[Any], context: RunContext, tinker: TinkerService | None, policy: Any) -> Sampling:
    engine: InferenceEngine
    if tinker is None:
        engine = build_native_engine(context, policy)
        sync = build_memory_sync(context, policy, engine)
    else:
        engine = TinkerEngine(tinker, lambda: policy.client, context.chat)
        sync = MemorySync(policy, engine)
    return Sampling(engine, sync, plan.make_generator(context.rollout_config, context.chat.tokenizer, engine))


def _build_generator(plan: Plan[Any], context: RunContext, resources: Resources, router: Router) -> GeneratorInterface:
    config, ray, layout = context.rollout_config, resources.ray, resources.layout
    if ray is None or layout is None or not layout.env_workers:
        return plan.make_generator(config, context.chat.tokenizer, router)
    from skyrl_train.placement.env_workers import EnvWorkers

    key = api_key() if config.generator.remote_inference_engine_urls else ray.key
    make = functools.partial(_in_worker, plan.make_generator, key)
    return EnvWorkers(ray, layout.env_workers, config, make, router, plan.env_workers)


def _in_worker(make: MakeGenerator, key: str | None, config: SkyRLConfig) -> tuple[GeneratorInterface, "RouterClient"]:
    """Builds an environment worker's generator, in that worker."""
    from skyrl_train.placement.env_workers import RouterClient

    context = make_context(config, open_models(config), own_hardware(config), config.generator.max_sequence_length)
    sampler = RouterClient(lambda urls: connect(context, urls, key), context.chat.end_ids)
    return make(config, context.chat.tokenizer, sampler), sampler


def _reserve_on_ray(
    config: SkyRLConfig, layout: ClusterLayout, folder: Path, held: contextlib.ExitStack
) -> "RayLauncher":
    from skyrl_train.placement.ray_cluster import ray_cluster

    refuse_if_running(folder)  # or the error would be that Ray has no room
    held.enter_context(ray_cluster(config.trainer.placement.ray_address))
    from skyrl_train.placement.ray_launcher import RayLauncher

    launcher = RayLauncher(config.trainer, layout, folder / "logs", held)
    shared = "; the engines take turns with the policy" if layout.colocated else ""
    logger.info("on Ray: %s%s", layout.describe(gpus=launcher.gpus), shared)
    return launcher


def _check_with_hardware(plan: Plan[Any], context: RunContext) -> RunContext:
    """Makes the checks that need the hardware, and leaves out the rows that are too long."""
    if plan.command == "rl":
        check_engines(context)
    room = context.prompt_room if plan.command == "rl" else context.model.context
    for rows in (plan.training, plan.validation):
        rows.fit(context.chat, plan.config.trainer.max_prompt_length, room)
    return context


def _check_algorithm(config: SkyRLConfig) -> None:
    algorithm, sampling = config.trainer.algorithm, config.generator.sampling_params
    group_size, estimator = config.generator.n_samples_per_prompt, ESTIMATORS[algorithm.advantage_estimator]
    if POLICY_LOSSES[algorithm.policy_loss_type].scope == "pair":
        raise ConfigError(f"the loss '{algorithm.policy_loss_type}' needs pairs; run `skyrl-train dpo`")
    correction_of(config)
    needs = {estimator.name: estimator.min_group_size, "dynamic sampling": 2 if algorithm.dynamic_sampling.type else 1}
    for name, needed in needs.items() if config.trainer.learns_from_rewards else ():
        if group_size < needed:
            raise ConfigError(
                f"{name} compares the episodes of a prompt, so generator.n_samples_per_prompt "
                f"must be at least {needed}, not {group_size}"
            )
    if sampling.temperature == 0 or sampling.top_k == 1:
        raise ConfigError(
            "generator.sampling_params is greedy (temperature 0 or top_k 1), so the policy never explores"
        )
    if sampling.truncates and not algorithm.enable_sample_support_replay:
        logger.warning(
            "top-k and top-p bias the gradient, which is that of the whole distribution; "
            "trainer.algorithm.enable_sample_support_replay=true makes it exact"
        )
    check_teachers(config)
    if (algorithm.overlong_buffer.len or 0) > sampling.max_generate_length:
        raise ConfigError("trainer.algorithm.overlong_buffer.len is over generator.sampling_params.max_generate_length")
