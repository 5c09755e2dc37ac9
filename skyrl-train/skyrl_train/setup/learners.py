"""Builds the policy, the reference and the critic in this process, by the strategy that the config chooses.

To add a kind of learner, write its `check` and `build` functions here, and give them an entry in `STRATEGIES`.
"""

import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from skyrl_train.config import SkyRLConfig
from skyrl_train.config.files import stored_settings
from skyrl_train.config.placement import MegatronConfig, Role, is_frozen, kind_of
from skyrl_train.config.trainer import LoraConfig, OptimizerConfig
from skyrl_train.config.trees import flatten
from skyrl_train.error import ConfigError
from skyrl_train.learners.megatron.limits import check_split
from skyrl_train.learners.torch_learner import TorchCritic, TorchLearner, WithoutAdapter
from skyrl_train.learners.way_probe import choose_way
from skyrl_train.models.anatomy import trains_tower
from skyrl_train.models.loading import load_policy, require_bitsandbytes, skeleton
from skyrl_train.models.lora import EXPERTS, add_adapter, add_adapter_to_skeleton
from skyrl_train.models.source import ModelSource
from skyrl_train.setup.context import Models, RunContext

_READ_BY_RANKS = (
    *("policy", "ref", "critic", "teacher", "strategy", "seed", "vision"),
    *("dtype", "max_tokens_per_micro_batch", "gradient_checkpointing", "prefix_sharing"),
)
_SPLIT_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
_UNSPLIT = "use trainer.strategy=fsdp2, without parallel sizes"


@dataclass(frozen=True)
class Strategy:
    """A way to hold a model on one rank or several."""

    check: Callable[[SkyRLConfig, Models, Role, int], None]  # refuses what cannot work on so many ranks
    build: Callable[[RunContext, Role], Any]  # every rank calls it, with the same roles in the same order


def build_learners(context: RunContext, roles: Sequence[Role], ranks: int = 1) -> dict[Role, Any]:
    """Builds a learner for each role. With several ranks, call it on each once they have joined."""
    build, learners = STRATEGIES[strategy_of(context.config, ranks)].build, dict[Role, Any]()
    for role in roles:
        free = role == "ref" and "policy" in learners and context.reference_is_free
        learners[role] = WithoutAdapter(learners["policy"]) if free else build(context, role)
    if isinstance(learners.get("policy"), TorchLearner):
        learners["policy"].teacher = next((learners[role] for role in roles if kind_of(role) == "teacher"), None)
    return learners


def check_ranks(config: SkyRLConfig, models: Models, role: Role, ranks: int) -> None:
    """Refuses what cannot work, without loading weights."""
    if ranks % (needed := config.trainer.keys_of(role).ranks_per_replica(config.trainer.sharding)):
        raise ConfigError(
            f"the parallel sizes of trainer.{kind_of(role)} need a multiple of {needed} ranks, and it has {ranks}; "
            "see trainer.placement, or torchrun's --nproc-per-node"
        )
    _check_quantized(config, models, role, strategy := strategy_of(config, ranks))
    STRATEGIES[strategy].check(config, models, role, ranks)


def _check_quantized(config: SkyRLConfig, models: Models, role: Role, strategy: str) -> None:
    keys = config.trainer.keys_of(role).model
    asked = not is_frozen(role) and keys.quantization is not None
    if not asked and not models[role].quantized:
        return
    cause = f"trainer.{kind_of(role)}.model.quantization is set" if asked else f"'{models[role].path}' is quantized"
    if asked and models[role].quantized:
        raise ConfigError(f"{cause}, and '{models[role].path}' is quantized already; leave the key out")
    if not is_frozen(role) and not keys.lora.rank:
        raise ConfigError(f"{cause}, so only an adapter can be trained; set trainer.{kind_of(role)}.model.lora.rank")
    if strategy != "plain":
        raise ConfigError(f"{cause}, and {strategy} cannot shard quantized weights; train it on one GPU")
    require_bitsandbytes()


def strategy_of(config: SkyRLConfig, ranks: int) -> str:
    """The name of the strategy to build with.

    One rank that offloads nothing has no use for FSDP2, and holds a plain model.
    """
    trainer = config.trainer
    if trainer.strategy not in (None, "fsdp2"):
        return str(trainer.strategy)
    offloads = any(
        part.fsdp_config.cpu_offload for part in (trainer.policy, trainer.ref, trainer.critic, trainer.teacher)
    )
    return "fsdp2" if ranks > 1 or offloads else "plain"


def prepare_process(config: SkyRLConfig) -> None:
    """Checks and sets up a process that will hold learners. Call it before its ranks join."""
    if config.trainer.strategy == "megatron" and importlib.util.find_spec("megatron") is None:
        raise ConfigError("trainer.strategy=megatron needs Megatron-Core; install skyrl-train's extra 'mcore'")
    if config.generator.backend == "sglang":  # it turns NCCL's cuMem off, and both ends of a broadcast must agree
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")


def learner_settings(config: SkyRLConfig) -> dict[str, Any]:
    """The settings that the ranks read from a config of their own, and so must have in common with the run's."""
    trainer = stored_settings(config)["trainer"]
    return flatten({name: trainer[name] for name in _READ_BY_RANKS if name in trainer}, "trainer.")


def build_plain(context: RunContext, role: Role, *, trains: bool = True) -> TorchLearner:
    """Builds a learner that holds its whole model in this process.

    Without `trains` it has no optimizer, which is enough to load, score and export.
    """
    lora, optimizer = _training_keys(context, role)
    dtype = (
        context.hardware.dtype if lora.rank or is_frozen(role) else torch.float32
    )  # no update needs more when frozen
    quantization = None if is_frozen(role) else context.config.trainer.keys_of(role).model.quantization
    source = context.models[role]
    model = load_policy(source.weights_path, context.device, dtype, quantization, tower=trains_tower(source.config))
    model = model.requires_grad_(False) if is_frozen(role) else model
    adapter = add_adapter(model, lora, context.lora_seed) if lora.rank else None
    return _torch_learner(context, role, model, optimizer if trains else None, adapter)


def check_fsdp(config: SkyRLConfig, models: Models, role: Role, ranks: int) -> None:
    from skyrl_train.learners.fsdp.tensor_parallel import check_plan

    keys, prefix = config.trainer.keys_of(role), f"trainer.{kind_of(role)}"
    tensor, sequence = keys.tensor_parallel_size, keys.sequence_parallel_size
    if ranks % (tensor * sequence):
        raise ConfigError(
            f"{prefix}.tensor_parallel_size ({tensor}) times {prefix}.sequence_parallel_size ({sequence}) "
            f"must divide its number of ranks ({ranks})"
        )
    model = models[role]
    if tensor > 1:
        _check_flat(config, model, "tensor parallelism")
        check_plan(skeleton(model.config), model.path, tensor, f"{prefix}.tensor_parallel_size")
    if sequence > 1:
        _check_like_llama(config, model, "sequence parallelism")
        if (heads := model.config.num_attention_heads // tensor) % sequence:
            raise ConfigError(
                f"{prefix}.sequence_parallel_size ({sequence}) must divide the model's attention heads "
                f"({heads}{' on each tensor-parallel rank' if tensor > 1 else ''})"
            )


def _check_like_llama(config: SkyRLConfig, model: ModelSource, what: str) -> None:
    """Refuses a model for a strategy that knows its layers by their names, and runs them flat."""
    kind, layers = model.config.model_type, getattr(model.config, "layer_types", None)
    if kind not in _SPLIT_FAMILIES:
        reason = f"is a '{kind}' model, and only {', '.join(_SPLIT_FAMILIES)} can have {what}"
    elif set(layers) != {"full_attention"} if layers else kind != "llama" and model.config.sliding_window:
        reason = f"has a sliding window, which cannot have {what}"
    else:
        return _check_flat(config, model, what)
    raise ConfigError(f"'{model.path}' {reason}; {_UNSPLIT}")


def _check_flat(config: SkyRLConfig, model: ModelSource, what: str) -> None:
    """Refuses a model whose trees cannot be divided among ranks."""
    if (way := choose_way(model.config, config.trainer.prefix_sharing)).name != "flat":
        reason = f"must run flat to have {what}, and it runs {way}"
    elif trains_tower(model.config):
        reason = f"cannot have {what} with trainer.vision.train_tower"
    elif EXPERTS in (
        *config.trainer.policy.model.lora.target_modules,
        *config.trainer.critic.model.lora.target_modules,
    ):
        reason = f"cannot have {what} with an adapter on its experts"
    else:
        return
    raise ConfigError(f"'{model.path}' {reason}; {_UNSPLIT}")


def build_fsdp(context: RunContext, role: Role) -> TorchLearner:
    from skyrl_train.learners.fsdp.loading import ShardedLoader

    (lora, optimizer), source = _training_keys(context, role), context.models[role]
    keys = context.config.trainer.keys_of(role)
    loader = ShardedLoader(source.weights_path, source.config, keys, context.device, context.hardware.dtype)
    if is_frozen(role):
        model, sharding = loader.frozen()
        return _torch_learner(context, role, model, None, None, sharding)
    model, adapter, sharding = loader.trainable(lora, context.lora_seed, value_head=role == "critic")
    return _torch_learner(context, role, model, optimizer, adapter, sharding)


def check_megatron(config: SkyRLConfig, models: Models, role: Role, ranks: int) -> None:
    """Refuses a Megatron-Core split that cannot work. It does not import Megatron-Core, so a dry run needs none."""
    _check_like_llama(config, models[role], "Megatron-Core")
    own, (splitter, sizes) = config.trainer.keys_of(role).megatron_config, megatron_sizes(config, role)
    if own != MegatronConfig() and own.settled() != sizes.settled():
        kind = kind_of(role)
        raise ConfigError(
            f"trainer.{kind}.megatron_config differs from the policy's, whose ranks it shares, and Megatron-Core "
            f"splits a process's models alike. Leave it out, or set trainer.placement.{kind}_num_gpus_per_node"
        )
    check_split(models[role].config, sizes, ranks, f"trainer.{kind_of(splitter)}.megatron_config", role)


def build_megatron(context: RunContext, role: Role) -> Any:
    from skyrl_train.learners.megatron.learner import MegatronCritic, MegatronLearner, Setup

    (lora, optimizer), source, trainer = _training_keys(context, role), context.models[role], context.config.trainer
    sizes = megatron_sizes(context.config, role)[1]
    setup = Setup(sizes, context.execution, context.device, trainer.placement.call_timeout)
    stock = skeleton(source.config)
    adapter = add_adapter_to_skeleton(stock, lora, context.lora_seed) if lora.rank else None
    if role == "critic":
        return MegatronCritic(source.weights_path, stock, optimizer, setup)
    return MegatronLearner(
        source.weights_path, stock, optimizer, setup, adapter, moe_aux_loss_coef=_aux_loss(context, role)
    )


def megatron_sizes(config: SkyRLConfig, role: Role) -> tuple[Role, MegatronConfig]:
    """The role whose Megatron-Core sizes apply to `role`, and those sizes.

    A model on the policy's ranks is split as the policy is.
    """
    splitter = role if getattr(config.trainer.placement, f"{kind_of(role)}_num_gpus_per_node") else "policy"
    return splitter, config.trainer.keys_of(splitter).megatron_config


STRATEGIES = {
    "plain": Strategy(lambda *nothing_to_check: None, build_plain),
    "fsdp2": Strategy(check_fsdp, build_fsdp),
    "megatron": Strategy(check_megatron, build_megatron),
}


def _torch_learner(
    context: RunContext, role: Role, model: Any, optimizer: OptimizerConfig | None, adapter: Any, sharding: Any = None
) -> TorchLearner:
    execution = replace(context.execution, vision=context.models[role].vision)
    if role == "critic":
        return TorchCritic(model, optimizer, execution, sharding=sharding)
    coefficient = _aux_loss(context, role)
    return TorchLearner(model, optimizer, execution, adapter, moe_aux_loss_coef=coefficient, sharding=sharding)


def _training_keys(context: RunContext, role: Role) -> tuple[LoraConfig, OptimizerConfig | None]:
    keys = context.config.trainer.keys_of(role)
    return (LoraConfig(), None) if is_frozen(role) else (keys.model.lora, keys.optimizer_config)


def _aux_loss(context: RunContext, role: Role) -> float:
    return context.config.trainer.policy.moe_aux_loss_coef if role == "policy" else 0.0
