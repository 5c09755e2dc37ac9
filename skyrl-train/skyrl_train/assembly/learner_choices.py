"""What the config means for the learners: which kind, on how many ranks, and whether that can work."""

import importlib.util
import os
from typing import Any

from skyrl_train.assembly.parts import Parts
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.files import stored_settings
from skyrl_train.config.keys import flatten
from skyrl_train.config.placement import Role
from skyrl_train.error import ConfigError

_SHAPING = (
    *("policy", "ref", "critic", "strategy", "seed"),
    *("dtype", "max_tokens_per_micro_batch", "gradient_checkpointing"),
)


def learner_maker(parts: Parts, ranks: int) -> Any:
    """Call it on every rank, once they have joined."""
    if parts.config.trainer.strategy == "megatron":
        from skyrl_train.assembly.megatron_parts import MegatronParts

        return MegatronParts(parts)
    if is_plain(parts.config, ranks):
        return parts
    from skyrl_train.assembly.fsdp_parts import FsdpParts

    return FsdpParts(parts)


def is_plain(config: SkyRLConfig, ranks: int) -> bool:
    trainer = config.trainer
    offloads = any(part.fsdp_config.cpu_offload for part in (trainer.policy, trainer.ref, trainer.critic))
    return ranks == 1 and trainer.strategy != "megatron" and not offloads


def check_ranks(parts: Parts, role: Role, ranks: int) -> None:
    trainer = parts.config.trainer
    if ranks % (needed := getattr(trainer, role).ranks_per_replica(trainer.sharding)):
        raise ConfigError(
            f"the parallel sizes of trainer.{role} need a multiple of {needed} ranks, and it has {ranks}; "
            "see trainer.placement, or torchrun's --nproc-per-node"
        )
    if trainer.strategy == "megatron":
        from skyrl_train.assembly.megatron_parts import check_megatron

        check_megatron(parts, role, ranks)
    elif not is_plain(parts.config, ranks):
        from skyrl_train.assembly.fsdp_parts import check_fsdp

        check_fsdp(parts, role, ranks)


def check_installed(config: SkyRLConfig) -> None:
    if config.trainer.strategy == "megatron" and importlib.util.find_spec("megatron") is None:
        raise ConfigError("trainer.strategy=megatron needs Megatron-Core; install skyrl-train's extra 'mcore'")


def agree_on_nccl(config: SkyRLConfig) -> None:
    """SGLang turns NCCL's cuMem off, and both ends of a broadcast must have the same. Call it before NCCL starts."""
    if config.generator.backend == "sglang":
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")


def learner_settings(config: SkyRLConfig) -> dict[str, Any]:
    """What the ranks read from a config of their own, and so what that must have in common with the run's."""
    trainer = stored_settings(config)["trainer"]
    return flatten({name: trainer[name] for name in _SHAPING if name in trainer}, "trainer.")
