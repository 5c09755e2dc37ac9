"""Megatron-Core's gradient buffers and distributed optimizer, around torch's AdamW."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import optimizer as megatron
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from torch import Tensor, nn

from skyrl_train.checkpoints.tensors import MOMENTS, Part
from skyrl_train.config.trainer import OptimizerConfig


class ShardedAdamW:
    """The ranks that hold a parameter alike divide its float32 master and its moments among them.

    Gradients add up in float32 on each rank, and are reduced once, at the step.
    """

    def __init__(self, model: Any, config: OptimizerConfig, groups: Any) -> None:
        buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        layout = megatron.DistributedOptimizer.compute_full_param_layout(
            trained, None, groups.dp_cp.size(), buffers, groups.expt_dp.size()
        )
        self._model = DistributedDataParallel(
            model.config, buffers, model, pg_collection=groups, full_param_layout=layout
        )
        settings = megatron.OptimizerConfig(
            lr=config.lr, bf16=model.config.bf16, params_dtype=model.config.params_dtype, use_distributed_optimizer=True
        )
        self._chain = megatron.get_megatron_optimizer(
            settings, [self._model], config_overrides={}, use_gloo_process_groups=False, pg_collection=groups
        )
        self._parts = [part for part in self._chain.chained_optimizers if not part.is_stub_optimizer]  # dense, experts
        for part in self._parts:
            part.optimizer = _adamw(part.optimizer.param_groups, config)
        self._groups, self._max_grad_norm = groups, config.max_grad_norm
        self.steps = 0

    def restart(self, steps: int) -> None:
        """Sets AdamW's count, and zeroes its moments."""
        self.steps = steps
        for part in self._parts:
            for state in part.optimizer.state.values():
                for key, value in state.items():
                    value.fill_(steps if key == "step" else 0)

    def shards(self) -> Iterator[tuple[nn.Parameter, slice, dict[Part, Tensor]]]:
        """A parameter, this rank's span of it when flat, and the live master and moments of that span."""
        for part in self._parts:
            for parameter in part.model_param_group_index_map:
                span = part._get_model_param_range_map(parameter)["param"]
                state = part._get_main_param_and_optimizer_states(parameter)
                moments = {key: state[key] for key in MOMENTS}
                yield parameter, slice(span.start, span.end), {"weight": state["param"], **moments}

    def spread(self) -> None:
        """Gives the model the masters' values, after they were set."""
        self._chain.quantize_and_sync_model_params_from_main_params()

    def step(self, lr: float) -> float:
        """Returns the gradient's norm. `ChainedOptimizer.step` would apply a gradient that is not finite."""
        finalize_model_grads([self._model], pg_collection=self._groups)
        self._chain.prepare_grads()
        norm = float(self._chain.get_grad_norm())
        if math.isfinite(norm):
            if norm > self._max_grad_norm > 0 and (masters := self._chain.get_parameters()):
                clip_grad_by_total_norm_fp32(masters, self._max_grad_norm, norm)
            for group in self._chain.param_groups:
                group["lr"] = lr
            self._chain.step_with_ready_grads()
            self.steps += 1
        self._model.zero_grad_buffer()
        self._chain.zero_grad()
        return norm


def _adamw(groups: list[dict[str, Any]], config: OptimizerConfig) -> torch.optim.AdamW:
    """As one process has it. Megatron-Core would choose by what is installed, and each keeps its state otherwise."""
    optimizer = torch.optim.AdamW(
        [{"params": group["params"]} for group in groups],
        betas=config.adam_betas,
        weight_decay=config.weight_decay,
        fused=True,
    )
    for group in groups:
        for master in group["params"]:
            moments = {key: torch.zeros_like(master) for key in MOMENTS}
            optimizer.state[master] = {"step": torch.zeros((), device=master.device), **moments}
    return optimizer
