"""Reaches learners that are not in this process: ranks on Ray or at a URL, or a Tinker server."""

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skyrl_train.algorithms.estimators import ESTIMATORS
from skyrl_train.algorithms.policy_loss import POLICY_LOSSES
from skyrl_train.compute import in_thread
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.files import to_toml
from skyrl_train.config.placement import Role
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import ConfigError
from skyrl_train.learners.dealer import Dealer
from skyrl_train.learners.remote.client import Connection, RemoteLearner
from skyrl_train.learners.tinker_learner import TinkerLearner
from skyrl_train.models.cost import Cost
from skyrl_train.models.loading import auto_classes, skeleton
from skyrl_train.models.tinker_service import TinkerService
from skyrl_train.placement.launcher import Command
from skyrl_train.placement.layout import RankGroup
from skyrl_train.placement.user_code import Installed
from skyrl_train.serving import KEY_VARIABLE
from skyrl_train.setup.context import RunContext
from skyrl_train.setup.learners import learner_settings

if TYPE_CHECKING:
    from skyrl_train.placement.ray_launcher import RayLauncher

ALPHA = 32  # of a Tinker server's adapters


def start_ranks(config: SkyRLConfig, ray: "RayLauncher", group: RankGroup, held: contextlib.ExitStack) -> Connection:
    started = ray.start_ranks(group, lambda code: _trainer_command(config, code, ray.key))
    connection = Connection(started.url, ray.key, config.trainer.placement.call_timeout, started.ended)
    return held.enter_context(contextlib.closing(connection))


def load_on_ranks(
    context: RunContext, connection: Connection, roles: Sequence[Role], folder: Path
) -> Future[dict[Role, Any]]:
    """Starts loading the learners on remote ranks.

    It returns at once, so that other ranks and the engines load meanwhile. Each step of the loading has a deadline.
    """
    config, cost = context.config, Cost.of(skeleton(context.model.config))

    def load() -> dict[Role, Any]:
        connection.wait_until_up(config.trainer.placement.start_timeout)
        with tempfile.NamedTemporaryFile(prefix=".seen-", dir=folder.absolute()) as marker:
            asked = {"roles": [*roles], "settings": learner_settings(config), "timeout": connection.timeout}
            replicas = connection.call("open", marker=marker.name, **asked).fields["replicas"]
        return {
            role: RemoteLearner(connection, role, dealer_of(context, replicas[role], cost), folder) for role in roles
        }

    return in_thread(load)


def dealer_of(context: RunContext, replicas: int, cost: Cost) -> Dealer:
    budget = functools.partial(context.execution.budget, context.device)
    return Dealer(replicas, budget, cost, may_skip=not context.config.trainer.policy.moe_aux_loss_coef)


def build_on_tinker(context: RunContext, service: TinkerService) -> dict[Role, Any]:
    policy, model = context.config.trainer.policy, context.model.config
    cost = Cost.of(skeleton(model)) if auto_classes(model) else Cost(0, 0)  # the server may know more families than we
    learners: dict[Role, Any] = {
        "policy": TinkerLearner(service, policy.model.lora.rank, context.lora_seed, policy.optimizer_config, cost)
    }
    if "ref" in context.models:  # an adapter that is never stepped adds nothing to the base model
        learners["ref"] = TinkerLearner(service, 1, 0, OptimizerConfig(), cost)
    return learners


def check_tinker(config: SkyRLConfig, command: str) -> None:
    """Refuses what a Tinker server does not offer."""
    trainer, lora, rl = config.trainer, config.trainer.policy.model.lora, command == "rl"
    algorithm, temperature = trainer.algorithm, config.generator.sampling_params.temperature
    lacks = {
        "has no trainer.policy.moe_aux_loss_coef": trainer.policy.moe_aux_loss_coef,
        "gives nothing to replay": rl
        and (algorithm.enable_sample_support_replay or config.generator.enable_return_routed_experts),
        "trains only adapters; set trainer.policy.model.lora.rank": not lora.rank,
        f"has a fixed trainer.policy.model.lora.alpha of {ALPHA}": lora.alpha not in (None, ALPHA),
        "adapts all of attention and the MLPs; leave out lora.target_modules": lora.target_modules,
        "has no reference but the base model": trainer.ref.model.path not in (None, trainer.policy.model.path),
        f"has no critic, which {algorithm.advantage_estimator} needs": (
            rl and ESTIMATORS[algorithm.advantage_estimator].needs_critic
        ),
        "gives no entropy for trainer.algorithm.use_entropy_loss": rl and algorithm.use_entropy_loss,
        f"gives no entropy for the loss '{algorithm.policy_loss_type}'": (
            rl and POLICY_LOSSES[algorithm.policy_loss_type].needs_entropy
        ),
        f"scores tokens at temperature 1, and generator.sampling_params has {temperature}": rl and temperature != 1,
    }
    for lack, matters in lacks.items():
        if matters:
            raise ConfigError(f"trainer.strategy=tinker {lack}")


def _trainer_command(config: SkyRLConfig, code: Installed, key: str) -> Command:
    trainer = config.trainer.model_copy(update={"plugins": tuple(map(code.locate, config.trainer.plugins))})
    return Command(
        ["{python}", "-m", "skyrl_train", "trainer", "@{folder}/config.toml", "--host", "{host}", "--port", "{port}"],
        {KEY_VARIABLE: key, **({"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if trainer.strategy == "megatron" else {})},
        {"config.toml": to_toml(config.model_copy(update={"trainer": trainer}), "trainer")},
    )
