"""Steps a Megatron-Core model's optimizer, and reads and writes its state under transformers' names."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import optimizer as megatron
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from torch import Tensor, nn

from skyrl_train.checkpoints.shards import Shard
from skyrl_train.checkpoints.tensors import MOMENTS, Part, frozen_digest
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.megatron.conversion import EMBEDDING, HEAD, Block, Region
from skyrl_train.models.distributed import Ranks
from skyrl_train.models.lora import base_name


class ShardedAdamW:
    """AdamW on Megatron-Core's distributed optimizer.

    The ranks that hold a parameter alike divide its float32 master and its moments among them.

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
        """Applies and clears the gradient, and returns its norm.

        It avoids `ChainedOptimizer.step`, which would apply a gradient that is not finite.
        """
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
    """Builds torch's AdamW, as a run in one process has it.

    Megatron-Core would choose by what is installed, and each choice keeps its state differently.
    """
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


@dataclass(frozen=True)
class _Held:
    """What this rank has of a region of a tensor. The optimizer's shards are flat, and may end within a row."""

    region: Region
    span: slice  # of the region, when flat
    parts: dict[Part, Tensor]  # flat and live
    speaks: bool  # of the ranks that have the same, one does


class MegatronState:
    """The `TrainingState` of a Megatron-Core model, through which it is saved and loaded.

    With an optimizer, the weights that it reads and writes are the float32 masters.
    """

    def __init__(
        self, stock: Any, blocks: dict[nn.Parameter, list[Block]], optimizer: ShardedAdamW | None, groups: Any
    ) -> None:
        self._optimizer, self._ranks = optimizer, Ranks.world()
        self._device = next(iter(blocks)).device
        self.shapes = {name: weight.shape for name, weight in stock.named_parameters() if weight.requires_grad}
        self._all_shapes = {base_name(name): weight.shape for name, weight in stock.named_parameters()}
        self._held: dict[str, list[_Held]] = defaultdict(list)
        for parameter, span, parts in optimizer.shards() if optimizer else ():
            self._hold(parameter, blocks[parameter], span, parts, _is_original(parameter, groups))
        for parameter in (each for each in blocks if optimizer is None or not each.requires_grad):
            replicas = groups.dp_cp if getattr(parameter, "allreduce", True) else groups.expt_dp
            speaks = _is_original(parameter, groups) and replicas.rank() == 0
            whole: dict[Part, Tensor] = {"weight": parameter.detach().view(-1)}
            self._hold(parameter, blocks[parameter], slice(0, parameter.numel()), whole, speaks)

    @property
    def steps(self) -> int:
        return self._optimizer.steps if self._optimizer else 0

    @functools.cached_property
    def frozen(self) -> str:
        return frozen_digest(self.read(name) for name in self._all_shapes if name not in self.shapes)

    def read(self, name: str) -> Tensor:
        """Gathers a whole weight.

        It is a collective: each number comes from one rank, and is zero on the others.
        """
        name = EMBEDDING if name == HEAD and name not in self._all_shapes else base_name(name)
        whole = torch.zeros(self._all_shapes[name], device=self._device)
        for held in self._held[name]:
            if held.speaks:
                region = whole[held.region]
                flat = region.new_zeros(region.numel())
                flat[held.span] = held.parts["weight"]
                region.copy_(flat.view(region.shape))
        return self._ranks.sum(whole)

    def shards(self, name: str, part: Part, *, once: bool) -> list[Shard]:
        shape, shards = self._all_shapes[name], []
        for held in (each for each in self._held[name] if each.speaks or not once):
            region = [slice(each, each + 1) if isinstance(each, int) else each for each in held.region]
            spans = [range(size)[each] for size, each in itertools.zip_longest(shape, region, fillvalue=slice(None))]  # type: ignore[arg-type]
            boxes = [*_boxes([*map(len, spans)], held.span.start, held.span.stop)]
            values = held.parts[part].split([math.prod(sizes) for _, sizes in boxes])
            for (offsets, sizes), flat in zip(boxes, values, strict=True):
                shards.append(Shard(tuple(span[at] for span, at in zip(spans, offsets, strict=True)), flat.view(sizes)))
        return shards

    def fill(self, name: str, read: Callable[[Region], Tensor]) -> None:
        """Sets this rank's part of a weight.

        It asks `read` only for the regions that this rank has some of. `spread` must follow.
        """
        for held in self._held[name]:
            values, weight = read(held.region).flatten()[held.span], held.parts["weight"]
            weight.copy_(values)
            rounded = weight.dtype not in (torch.float32, values.dtype)
            if rounded and held.speaks and name not in self.shapes:  # an adapter is merged into the stored base
                held.parts["weight"] = values.clone()

    def spread(self) -> None:
        if self._optimizer:
            self._optimizer.spread()

    def restart_optimizer(self, steps: int) -> None:
        assert self._optimizer is not None
        self._optimizer.restart(steps)

    def _hold(
        self, parameter: nn.Parameter, blocks: list[Block], span: slice, parts: dict[Part, Tensor], speaks: bool
    ) -> None:
        for block, inside, own in _overlaps(parameter, blocks, span):
            views = {part: flat.detach()[own] for part, flat in parts.items()}
            self._held[block.name].append(_Held(block.region, inside, views, speaks))


def _overlaps(parameter: nn.Parameter, blocks: list[Block], span: slice) -> Iterator[tuple[Block, slice, slice]]:
    """What each block has in common with a span of the flat parameter, counted from the start of either."""
    for block in blocks:
        first, last = (row * parameter[0].numel() for row in block.rows.indices(len(parameter))[:2])
        start, stop = max(first, span.start), min(last, span.stop)
        if start < stop:
            yield block, slice(start - first, stop - first), slice(start - span.start, stop - span.start)


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Covers a span of a flat tensor with boxes of it in this shape, in order. Yields their offsets and sizes."""
    inner = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if not within and (rows := (stop - start) // inner):
            yield (row, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * inner
        else:
            start = min(stop, (row + 1) * inner)
            for offsets, sizes in _boxes(shape[1:], within, start - row * inner):
                yield (row, *offsets), (1, *sizes)


def _is_original(parameter: nn.Parameter, groups: Any) -> bool:
    """Whether this rank has the original of a parameter.

    A later tensor-parallel rank's copy of a whole parameter is not that, nor is the last stage's copy of a tied
    embedding.
    """
    split = getattr(parameter, "tensor_model_parallel", False)
    return (split or groups.tp.rank() == 0) and not getattr(parameter, "shared", False)
