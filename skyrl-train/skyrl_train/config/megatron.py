"""How Megatron-Core splits a model."""

import math
from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from skyrl_train.config.section import Count, Section
from skyrl_train.config.trees import leaves

_DROPS_TOKENS = (
    "moe_expert_capacity_factor",
    "moe_expert_rank_capacity_factor",
    "moe_pad_expert_input_to_capacity",
    "moe_token_drop_policy",
    "moe_token_dropping",
)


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
        """A stage's ranks are divided once for attention, and once more for the experts."""
        attention = self.tensor_model_parallel_size * self.context_parallel_size
        experts = self.ranks_per_expert * self.expert_model_parallel_size
        return self.pipeline_model_parallel_size * math.lcm(attention, experts)

    def settled(self) -> Self:
        """With nothing unset, so that the same splits are equal."""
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
