"""Which splits of a model can work. It needs no weights, and does not import Megatron-Core."""

import itertools
from typing import Any

from skyrl_train.config.placement import MegatronConfig
from skyrl_train.error import ConfigError


def stage_layers(layers: int, stages: int) -> list[range]:
    """The layers of each pipeline stage. Those left over go to the early ones, since the last also runs the head."""
    sizes = [layers // stages + (stage < layers % stages) for stage in range(stages)]
    return [range(*bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def check_split(model: Any, sizes: MegatronConfig, ranks: int, section: str, role: str) -> None:
    """Refuses parallel sizes that do not fit the model or the ranks.

    `model` is a transformers config, and `section` the key of `sizes`, which may be another role's.
    """
    if ranks % sizes.ranks_per_replica:
        raise ConfigError(f"{section} takes a multiple of {sizes.ranks_per_replica} ranks, and there are {ranks}")
    if sizes.pipeline_model_parallel_size > model.num_hidden_layers:
        raise ConfigError(
            f"{section}.pipeline_model_parallel_size is {sizes.pipeline_model_parallel_size}, "
            f"and the {role} model has only {model.num_hidden_layers} layers"
        )
    tensor, key_heads = sizes.tensor_model_parallel_size, model.num_key_value_heads
    divides = [
        ("tensor_model_parallel_size", tensor, model.num_attention_heads, "attention heads"),
        ("tensor_model_parallel_size", tensor, model.intermediate_size, "MLP width"),
        (
            "tensor_model_parallel_size times context_parallel_size",
            tensor * sizes.context_parallel_size,
            model.num_attention_heads,
            "attention heads",
        ),
    ]
    if tensor % key_heads:
        divides.append(("tensor_model_parallel_size", tensor, key_heads, "key-value heads"))
    if model.model_type == "qwen3_moe":
        divides.append(("expert_model_parallel_size", sizes.expert_model_parallel_size, model.num_experts, "experts"))
        key = "expert_tensor_parallel_size" if sizes.expert_tensor_parallel_size else "tensor_model_parallel_size"
        divides.append((key, sizes.ranks_per_expert, model.moe_intermediate_size, "expert width"))
    elif f".{role}." in section and (sizes.expert_model_parallel_size > 1 or sizes.ranks_per_expert != tensor):
        key = "expert_model_parallel_size" if sizes.expert_model_parallel_size > 1 else "expert_tensor_parallel_size"
        raise ConfigError(f"{section}.{key} is set, and the {role} model has no experts")
    for key, size, whole, what in divides:
        if whole % size:
            raise ConfigError(f"{section}.{key} is {size}, which does not divide the {role} model's {what} ({whole})")
