"""The `trainer.placement` section."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from skyrl_train.config.section import Count, Positive, Section, Text, Whole

type Role = Literal["policy", "ref", "critic"]


class PlacementConfig(Section):
    policy_num_gpus_per_node: Count | None = None
    """The policy's ranks on each node: GPUs, or CPU processes. Setting it puts the run on Ray."""
    policy_num_nodes: Count = 1
    """The policy's nodes."""
    ref_num_gpus_per_node: Count | None = None
    """Ranks of its own for the reference. Unset: it shares the policy's."""
    ref_num_nodes: Count = 1
    """The reference's nodes."""
    critic_num_gpus_per_node: Count | None = None
    """Ranks of its own for the critic. Unset: it shares the policy's."""
    critic_num_nodes: Count = 1
    """The critic's nodes."""
    colocate_all: bool | None = None
    """Learners and engines take turns on the same devices. Unset: if training is synchronous and they are as many."""
    num_env_workers: Whole = 0
    """Ray processes that play the episodes. 0: this process plays them."""
    cpus_per_worker: Positive = 1.0
    """What each rank, engine and environment worker asks of Ray."""
    ray_address: Text | None = None
    """A running cluster, as `host:port` or `auto`. Unset: `RAY_ADDRESS`, or a new one on this machine."""
    trainer_url: Annotated[str, Field(pattern=r"^https?://[^/\s]+")] | None = None
    """Without Ray: where `skyrl-train trainer` serves the learners."""
    start_timeout: Positive = 1800.0
    """Seconds for the learners and the engines to start, loading included."""
    call_timeout: Positive = 3600.0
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
    for role in ("ref", "critic"):
        if getattr(placement, f"{role}_num_gpus_per_node") is None:
            yield rf"{prefix}{role}_num_nodes", f"trainer.placement.{role}_num_gpus_per_node is not set"
