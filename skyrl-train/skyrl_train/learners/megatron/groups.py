"""Megatron-Core's process groups."""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from skyrl_train.config.megatron import MegatronConfig


def open_groups(sizes: MegatronConfig, device: torch.device, timeout: float) -> Any:
    """Divides the default group. They are global, so other sizes end the learners that were made before.

    `timeout` is in seconds, for each collective.
    """
    groups = _divide(dist.group.WORLD, sizes.settled(), math.ceil(timeout / 60))
    if device.type == "cuda":
        model_parallel_cuda_manual_seed(0)  # nothing is drawn, but its layers enter a generator's context
    return groups


@functools.lru_cache(maxsize=1)
def _divide(world: Any, sizes: MegatronConfig, minutes: int) -> Any:
    if parallel_state.model_parallel_is_initialized():
        parallel_state.destroy_model_parallel()
    return parallel_state.initialize_model_parallel(
        **sizes.model_dump(), distributed_timeout_minutes=minutes, create_gloo_process_groups=False
    )
