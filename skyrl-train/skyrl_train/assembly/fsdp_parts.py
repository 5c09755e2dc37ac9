"""Building FSDP2 learners from the config, on each rank of the default process group."""

from typing import Any

import torch.distributed as dist

from skyrl_train.assembly.parts import Parts
from skyrl_train.config.placement import Role
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import ConfigError
from skyrl_train.learners.base import Scorer
from skyrl_train.learners.fsdp.loading import ShardedLoader
from skyrl_train.learners.fsdp.tensor_parallel import check_divisible
from skyrl_train.learners.torch_critic import TorchCritic
from skyrl_train.learners.torch_learner import TorchLearner, WithoutAdapter


def check_fsdp(parts: Parts, role: Role, ranks: int) -> None:
    """Refuses what cannot work, without loading weights."""
    keys, prefix, model = getattr(parts.config.trainer, role), f"trainer.{role}", parts.source(role).config
    tensor, sequence = keys.tensor_parallel_size, keys.sequence_parallel_size
    if ranks % (tensor * sequence):
        raise ConfigError(
            f"{prefix}.tensor_parallel_size ({tensor}) times {prefix}.sequence_parallel_size ({sequence}) "
            f"must divide its number of ranks ({ranks})"
        )
    check_divisible(model, tensor, sequence, prefix)


class FsdpParts:
    """Every rank makes the same calls, here and on what they return."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._trainer = parts, parts.config.trainer

    def learner(self, optimizer: OptimizerConfig | None) -> TorchLearner:
        policy, execution = self._trainer.policy, self._parts.execution
        model, adapter, sharding = self._loader("policy").trainable(policy.model.lora, self._parts.lora_seed)
        return TorchLearner(
            model, optimizer, execution, adapter, moe_aux_loss_coef=policy.moe_aux_loss_coef, sharding=sharding
        )

    def reference(self, learner: Any) -> Scorer:
        """`learner` is None if the reference has ranks of its own."""
        if learner is not None and self._parts.reference_is_free:
            return WithoutAdapter(learner)
        model, sharding = self._loader("ref").frozen()
        return TorchLearner(model, None, self._parts.execution, sharding=sharding)

    def critic(self) -> TorchCritic:
        critic = self._trainer.critic
        model, _, sharding = self._loader("critic").trainable(critic.model.lora, self._parts.lora_seed, value_head=True)
        return TorchCritic(model, critic.optimizer_config, self._parts.execution, sharding=sharding)

    def _loader(self, role: Role) -> ShardedLoader:
        parts, source = self._parts, self._parts.source(role)
        check_fsdp(parts, role, dist.get_world_size())
        return ShardedLoader(
            source.path, source.config, getattr(self._trainer, role), parts.device, parts.execution.dtype
        )
