"""CUDA graphs. A replay runs the captured operators on the very tensors that they had, and none of the program."""

import contextlib
import threading

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

_thread = threading.local()


class Graph:
    def __init__(self):
        self.calls = []

    def pool(self):
        return 0, 1

    def replay(self):
        with _disable_current_modes(), torch.inference_mode(), torch._C._DisableAutocast():
            for run, args, kwargs, outputs in self.calls:
                for output, new in zip(outputs, tree_leaves(run(*args, **kwargs)), strict=False):
                    output.copy_(new)


@contextlib.contextmanager
def capturing(graph, pool=None, capture_error_mode="global"):
    _thread.graph = graph
    try:
        yield
    finally:
        _thread.graph = None


def is_capturing():
    return getattr(_thread, "graph", None) is not None


def record(operator, run, args, kwargs, result):
    outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    if is_capturing() and not is_view and not any(output.is_meta for output in outputs):
        _thread.graph.calls.append((run, args, kwargs, [] if operator._schema.is_mutable else outputs))
