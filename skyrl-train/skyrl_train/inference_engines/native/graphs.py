"""Replays decode steps as CUDA graphs, so that Python does not launch their two thousand kernels one by one."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from skyrl_train.error import first_line
from skyrl_train.inference_engines.native.experts import groups_on_device
from skyrl_train.inference_engines.native.gpu_attention import SlotTable
from skyrl_train.inference_engines.native.kv_cache import PADDING_SLOT, SCRATCH_SLOT
from skyrl_train.inference_engines.native.scheduler import Span, Step

logger = logging.getLogger(__name__)
aten = torch.ops.aten

# Takes a step, its `inputs()` as a tensor, and on a GPU its table. Returns the logits.
type Forward = Callable[[Step, Tensor, SlotTable | None], Tensor]

_CPU = torch.device("cpu")
_PADDING = Span([0], np.array([PADDING_SLOT]), cached=True)
_PADDING_INPUTS = (0, 0, SCRATCH_SLOT)
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


def padded_rows(rows: int) -> int:
    """A graph has one number of rows. They are the powers of two up to 64, and then the multiples of 64."""
    return 1 << (rows - 1).bit_length() if rows < 64 else rows + -rows % 64


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    bounds: Tensor
    logits: Tensor


class StepRunner:
    """Puts a step on the device and runs it: as a graph if it only decodes and that can be done, and else plainly."""

    def __init__(self, device: torch.device, replays: bool) -> None:
        self._device, self.replays = device, replays and device.type == "cuda"
        self._graphs: dict[int, _Graph] = {}  # by their rows
        self._slots = torch.empty(0, dtype=torch.int32)  # the table's, for all the graphs
        self._is_watched = False

    def forget(self) -> None:
        """Call it when the weights or the cache go, since a graph has their addresses."""
        self._graphs.clear()

    def __call__(self, forward: Forward, step: Step, inputs: list[list[int]]) -> Tensor:
        """The logits that it returns hold until the next call."""
        if self.replays and not step.prefills:
            return self._replay(forward, step, inputs)[: len(step.decodes)]
        return self._plainly(forward, step, inputs)

    def _plainly(self, forward: Forward, step: Step, inputs: list[list[int]]) -> Tensor:
        table = SlotTable.of(step.decodes, self._device) if self._device.type == "cuda" else None
        return forward(step, torch.tensor(inputs).to(self._device, non_blocking=True), table)

    def _replay(self, forward: Forward, step: Step, inputs: list[list[int]]) -> Tensor:
        rows = padded_rows(len(step.decodes))
        more = rows - len(step.decodes)
        step = Step(decodes=step.decodes + [_PADDING] * more)
        inputs = [row + [fill] * more for row, fill in zip(inputs, _PADDING_INPUTS, strict=True)]
        table = SlotTable.of(step.decodes, _CPU)
        if len(table.slots) > len(self._slots):
            self.forget()
            self._slots = torch.zeros(8 * len(table.slots), dtype=torch.int32, device=self._device)
        if rows in self._graphs:
            return self._launch(self._graphs[rows], inputs, table)
        # Running a step again writes the same KV again. This run also compiles kernels, and allocates the cache.
        plain = self._plainly(forward, step, inputs)
        try:
            self._graphs[rows] = graph = self._capture(forward, rows)
            if (~self._launch(graph, inputs, table).isclose(plain, rtol=0, atol=1e-3, equal_nan=True)).any():
                raise ValueError("a replay differs from the plain step, though it runs the same kernels")
        except Exception as error:
            logger.warning("decode steps are not replayed as CUDA graphs: %s", first_line(error))
            self.replays = False
            self.forget()
            return self._plainly(forward, step, inputs)  # a wrong replay may have written wrong KV
        return plain

    def _capture(self, forward: Forward, rows: int) -> _Graph:
        """Captures a step of padding, so that the first replay shows it if a step's numbers are fixed in the graph."""
        step = Step(decodes=[_PADDING] * rows)
        inputs, padding = torch.tensor(step.inputs(), device=self._device), SlotTable.of(step.decodes, self._device)
        if not self._is_watched:  # a capture that fails halfway can leave CUDA unusable, so look first
            with HostWaits() as waits:
                forward(step, inputs, padding)
            if waits.operators:
                raise ValueError(f"the step waits for the host, in {waits.operators[0]}")
            self._is_watched = True
        graph, pool = torch.cuda.CUDAGraph(), next((each.graph.pool() for each in self._graphs.values()), None)
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            logits = forward(step, inputs, SlotTable(self._slots, padding.bounds))
        return _Graph(graph, inputs, padding.bounds, logits)

    def _launch(self, graph: _Graph, inputs: list[list[int]], table: SlotTable) -> Tensor:
        graph.inputs.copy_(torch.tensor(inputs), non_blocking=True)
        graph.bounds.copy_(table.bounds, non_blocking=True)
        self._slots[: len(table.slots)].copy_(table.slots, non_blocking=True)
        graph.graph.replay()
        return graph.logits


class HostWaits(TorchDispatchMode):
    """Lists the operators that a graph cannot hold: those that pass numbers between the host and the GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[str] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if any(tensor.is_cuda for tensor in tensors) and _needs_host(operator, args, tensors):
            self.operators.append(str(operator))
        return result


def _needs_host(operator: Any, args: Any, tensors: list[Tensor]) -> bool:
    if operator is aten._grouped_mm.default:
        return not groups_on_device(args[0].device, args[0].dtype)
    if operator is aten.lift_fresh.default or any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        return True
    if operator in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags})
