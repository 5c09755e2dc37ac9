"""Defines the keys that put the models on ranks, and split each over its own."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from skyrl_train.config.section import DPO, EVERY_RUN, RL, TRAINER, TRAINING, Count, Positive, Section, Text, Whole
from skyrl_train.config.trees import leaves

type Role = str  # "policy", "ref", "critic", "teacher", or for one of the other teachers "teacher:NAME"

_DROPS_TOKENS = (
    "moe_expert_capacity_factor",
    "moe_expert_rank_capacity_factor",
    "moe_pad_expert_input_to_capacity",
    "moe_token_drop_policy",
    "moe_token_dropping",
)


def kind_of(role: Role) -> str:
    """The name of a role's section in the config."""
    return role.partition(":")[0]


def is_frozen(role: Role) -> bool:
    return kind_of(role) in ("ref", "teacher")


class PlacementConfig(Section):
    policy_num_gpus_per_node: Annotated[Count | None, TRAINING] = None
    """The policy's ranks on each node: GPUs, or CPU processes. Setting it puts the run on Ray."""
    policy_num_nodes: Annotated[Count, TRAINING] = 1
    """The policy's nodes."""
    ref_num_gpus_per_node: Annotated[Count | None, RL | DPO] = None
    """Ranks of its own for the reference. Unset: it shares the policy's."""
    ref_num_nodes: Annotated[Count, RL | DPO] = 1
    """The reference's nodes."""
    critic_num_gpus_per_node: Annotated[Count | None, RL] = None
    """Ranks of its own for the critic. Unset: it shares the policy's."""
    critic_num_nodes: Annotated[Count, RL] = 1
    """The critic's nodes."""
    teacher_num_gpus_per_node: Annotated[Count | None, RL] = None
    """Ranks of their own for the teachers. Unset: they share the policy's."""
    teacher_num_nodes: Annotated[Count, RL] = 1
    """The teachers' nodes."""
    colocate_all: Annotated[bool | None, RL | DPO] = None
    """Learners and engines take turns on the same devices. Unset: they do if training is synchronous, and the
    engines take as many devices as the policy."""
    num_env_workers: Annotated[Whole, RL] = 0
    """Ray actors that play the episodes, each with its own `generator.env_workers`. 0: this process plays them."""
    cpus_per_worker: Annotated[Positive, TRAINING] = 1.0
    """What each rank, engine and environment worker asks of Ray."""
    ray_address: Annotated[Text | None, TRAINING] = None
    """A running cluster, as `host:port` or `auto`. Unset: `RAY_ADDRESS`, or a new one on this machine."""
    max_restarts: Annotated[Whole, TRAINING] = 3
    """How often the run starts its processes again after losing some, without reaching a newer checkpoint."""
    trainer_url: Annotated[Annotated[str, Field(pattern=r"^https?://[^/\s]+")] | None, TRAINING] = None
    """Without Ray: where `skyrl-train trainer` serves the learners."""
    start_timeout: Annotated[Positive, EVERY_RUN] = 1800.0
    """Seconds for the learners and the engines to start, loading included."""
    call_timeout: Annotated[Positive, TRAINING | TRAINER] = 3600.0
    """Seconds for each pass, step, save and load of learners in other processes."""

    @property
    def on_ray(self) -> bool:
        return self.policy_num_gpus_per_node is not None

    @property
    def elsewhere(self) -> bool:
        """Whether the learners are in other processes."""
        return self.on_ray or self.trainer_url is not None


def idle_placement_keys(placement: PlacementConfig) -> Iterator[tuple[str, str]]:
    prefix = r"trainer\.placement\."
    if placement.on_ray:
        yield rf"{prefix}trainer_url", "Ray starts the learners when trainer.placement.policy_num_gpus_per_node is set"
    else:
        yield rf"{prefix}(?!trainer_url|\w+_timeout).*", "trainer.placement.policy_num_gpus_per_node is not set"
    for role in ("ref", "critic", "teacher"):
        if getattr(placement, f"{role}_num_gpus_per_node") is None:
            yield rf"{prefix}{role}_num_nodes", f"trainer.placement.{role}_num_gpus_per_node is not set"


class MegatronConfig(Section):
    tensor_model_parallel_size: Count = 1
    """Ranks that split each layer's weights."""
    pipeline_model_parallel_size: Count = 1
    """Ranks that split the layers."""
    context_parallel_size: Count = 1
    """Ranks that split each tree's tokens."""
    expert_model_parallel_size: Count = 1
    """Ranks that split an MoE's experts."""
    expert_tensor_parallel_size: Count | None = None
    """Ranks that split each expert's weights. Unset: `tensor_model_parallel_size`."""

    @property
    def ranks_per_expert(self) -> int:
        return self.expert_tensor_parallel_size or self.tensor_model_parallel_size

    @property
    def ranks_per_replica(self) -> int:
        """The ranks that one copy of the model takes.

        A stage's ranks are divided once for attention, and once more for the experts.
        """
        attention = self.tensor_model_parallel_size * self.context_parallel_size
        experts = self.ranks_per_expert * self.expert_model_parallel_size
        return self.pipeline_model_parallel_size * math.lcm(attention, experts)

    def settled(self) -> Self:
        """A copy with nothing unset, so that the same splits are equal."""
        return self.model_copy(update={"expert_tensor_parallel_size": self.ranks_per_expert})

    @model_validator(mode="before")
    @classmethod
    def _keep_every_token(cls, given: Any) -> Any:
        for path, _ in leaves(given) if isinstance(given, Mapping) and given else ():
            if path[-1] in _DROPS_TOKENS:
                raise ValueError(
                    f"{path[-1]} is for token dropping, which would make a token's logprob depend on what it is "
                    "packed with, and differ from the sampler's. Leave it out"
                )
        return given


class FsdpConfig(Section):
    cpu_offload: bool = False
    """Keep weights, gradients and the optimizer in host memory, and move each layer to the GPU as it runs."""


class Parallelism(Section):
    """The keys that all the models have alike. Ranks that are left over split the batch."""

    tensor_parallel_size: Annotated[Count, TRAINING | TRAINER] = 1
    """With `fsdp2`: ranks that split each layer's weights."""
    sequence_parallel_size: Annotated[Count, TRAINING | TRAINER] = 1
    """With `fsdp2`: ranks that split each tree's tokens (Ulysses)."""
    fsdp_config: Annotated[FsdpConfig, TRAINING | TRAINER] = FsdpConfig()
    megatron_config: Annotated[MegatronConfig, TRAINING | TRAINER] = MegatronConfig()

    def ranks_per_replica(self, strategy: str | None) -> int:
        """The ranks that one copy of the model takes. The number of ranks must be a multiple of this."""
        if strategy == "megatron":
            return self.megatron_config.ranks_per_replica
        return self.tensor_parallel_size * self.sequence_parallel_size


def idle_parallel_keys(strategy: str | None) -> Iterator[tuple[str, str]]:
    if strategy != "megatron":
        yield r"trainer\.\w+\.megatron_config\..*", "trainer.strategy is not megatron"
    if strategy != "fsdp2":
        yield r"trainer\.\w+\.((tensor|sequence)_parallel_size|fsdp_config\..*)", "trainer.strategy is not fsdp2"
