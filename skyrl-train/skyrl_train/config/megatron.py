"""How Megatron-Core splits a model."""

import math

from skyrl_train.config.section import Count, Section


class MegatronConfig(Section):
    tensor_model_parallel_size: Count = 1
    """Ranks that split each layer's weights."""
    pipeline_model_parallel_size: Count = 1
    """Ranks that split the layers."""
    context_parallel_size: Count = 1
    """Ranks that split each sequence's tokens."""
    expert_model_parallel_size: Count = 1
    """Ranks that split an MoE's experts."""

    @property
    def ranks_per_replica(self) -> int:
        model = self.tensor_model_parallel_size * self.pipeline_model_parallel_size
        return model * math.lcm(self.context_parallel_size, self.expert_model_parallel_size)
