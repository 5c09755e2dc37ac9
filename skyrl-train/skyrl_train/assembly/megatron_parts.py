"""A rank's learners on Megatron-Core, and what they cannot do."""

from typing import TYPE_CHECKING, Any

from skyrl_train.assembly.parts import Parts
from skyrl_train.config.placement import Role
from skyrl_train.config.trainer import LoraConfig, OptimizerConfig
from skyrl_train.error import ConfigError
from skyrl_train.learners.base import Scorer, Trainable
from skyrl_train.learners.megatron.limits import check_split
from skyrl_train.learners.torch_learner import WithoutAdapter
from skyrl_train.models.loading import ModelSource, skeleton
from skyrl_train.models.lora import add_adapter_to_skeleton
from skyrl_train.models.ranks import Ranks

if TYPE_CHECKING:
    from skyrl_train.learners.megatron.tree_model import Setup


class MegatronParts:
    """Every rank of the default process group makes one, and asks it for the same learners in the same order."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._trainer = parts, parts.config.trainer

    def learner(self, optimizer: OptimizerConfig | None) -> Any:
        from skyrl_train.learners.megatron.learner import MegatronLearner

        source, policy, setup = self._parts.model, self._trainer.policy, self._setup("policy")
        stock, adapter = self._skeleton(source, policy.model.lora)
        return MegatronLearner(
            source.path, stock, optimizer, setup, adapter, moe_aux_loss_coef=policy.moe_aux_loss_coef
        )

    def reference(self, learner: Any) -> Scorer:
        """`learner` is None if the reference has ranks of its own."""
        from skyrl_train.learners.megatron.learner import MegatronLearner

        source, setup = self._parts.source("ref"), self._setup("ref")
        if learner is not None and self._parts.reference_is_free:
            return WithoutAdapter(learner)
        return MegatronLearner(source.path, skeleton(source.config), None, setup)

    def critic(self) -> Trainable:
        from skyrl_train.learners.megatron.critic import MegatronCritic

        source, critic, setup = self._parts.source("critic"), self._trainer.critic, self._setup("critic")
        return MegatronCritic(source.path, self._skeleton(source, critic.model.lora)[0], critic.optimizer_config, setup)

    def _skeleton(self, source: ModelSource, lora: LoraConfig) -> tuple[Any, Any]:
        stock = skeleton(source.config)
        return stock, add_adapter_to_skeleton(stock, lora, self._parts.lora_seed) if lora.rank else None

    def _setup(self, role: Role) -> "Setup":
        from skyrl_train.learners.megatron.tree_model import Setup

        parts = self._parts
        check_megatron(parts, role, Ranks.world().count)
        sizes = getattr(self._trainer, _splitter(parts, role)).megatron_config
        return Setup(sizes, parts.execution, parts.device, self._trainer.placement.call_timeout)


def check_megatron(parts: Parts, role: Role, ranks: int) -> None:
    """Refuses what cannot work. It loads no weights, and does not import Megatron-Core."""
    trainer, splitter = parts.config.trainer, _splitter(parts, role)
    own, sizes = (getattr(trainer, each).megatron_config for each in (role, splitter))
    if own != type(own)() and own.settled() != sizes.settled():
        raise ConfigError(
            f"trainer.{role}.megatron_config differs from the policy's, whose ranks it shares, and Megatron-Core "
            f"splits a process's models alike. Leave it out, or set trainer.placement.{role}_num_gpus_per_node"
        )
    check_split(parts.source(role).config, sizes, ranks, f"trainer.{splitter}.megatron_config", role)


def _splitter(parts: Parts, role: Role) -> Role:
    """The role whose `megatron_config` holds for this one."""
    return role if getattr(parts.config.trainer.placement, f"{role}_num_gpus_per_node") else "policy"
