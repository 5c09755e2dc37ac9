"""How a model is split over its ranks."""

from collections.abc import Iterator

from skyrl_train.config.megatron import MegatronConfig
from skyrl_train.config.section import Count, Section


class FsdpConfig(Section):
    cpu_offload: bool = False
    """Keep weights, gradients and the optimizer in host memory, and move each layer to the GPU as it runs."""


class Parallelism(Section):
    """The keys that the policy, the reference and the critic have alike. Ranks that are left over split the batch."""

    tensor_parallel_size: Count = 1
    """With `fsdp2`: ranks that split each layer's weights."""
    sequence_parallel_size: Count = 1
    """With `fsdp2`: ranks that split each tree's tokens (Ulysses)."""
    fsdp_config: FsdpConfig = FsdpConfig()
    megatron_config: MegatronConfig = MegatronConfig()

    def ranks_per_replica(self, strategy: str | None) -> int:
        """The number of ranks must be a multiple of this."""
        if strategy == "megatron":
            return self.megatron_config.ranks_per_replica
        return self.tensor_parallel_size * self.sequence_parallel_size


def idle_parallel_keys(strategy: str | None) -> Iterator[tuple[str, str]]:
    if strategy != "megatron":
        yield r"trainer\.\w+\.megatron_config\..*", "trainer.strategy is not megatron"
    if strategy != "fsdp2":
        yield r"trainer\.\w+\.((tensor|sequence)_parallel_size|fsdp_config\..*)", "trainer.strategy is not fsdp2"
