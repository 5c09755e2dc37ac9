"""Where the time of our step goes, and the rate of arithmetic that this machine reaches."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from skyrl_train.inference_engines.native import engine, fused, paged
from skyrl_train.inference_engines.native.attention import DecodeAttention
from skyrl_train.kernels.layer import LayerKernels
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models import head, kept_products, layers, matmul, tree_attention

PHASES = {
    "sampling": (engine.NativeEngine, "_run"),
    "gradient": (TorchLearner, "forward_backward"),
    "optimizer": (TorchLearner, "optim_step"),
    "weights to the engine": (engine.NativeEngine, "_load"),
}
KERNELS = [
    ("matrix products", matmul.PackedLinear, "__call__"),
    *(("matrix products", user, name) for user in (matmul, head) for name in ("linear", "weight_gradient")),
    *(("matrix products", LayerKernels, half) for half in ("project", "finish_")),  # with the little between them
    *(("matrix products", user, "linear") for user in (layers, kept_products)),
    ("attention", DecodeAttention, "__call__"),
    *(("attention", user, "attend_to_prompt") for user in (fused, paged)),
    *(
        ("attention", kernel, direction)
        for kernel in (tree_attention._CompiledAttention, tree_attention._AttentionByRuns)
        for direction in ("forward", "backward")
    ),
]


class Stopwatch:
    """A kernel's seconds count under "phase: kernel" and not under its phase. New weights close a step."""

    def __init__(self) -> None:
        self.steps: list[Counter[str]] = [Counter()]
        self._phase = ""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for name, owner, method in [*((name, *place) for name, place in PHASES.items()), *KERNELS]:
                patches.enter_context(mock.patch.object(owner, method, self._timed(name, getattr(owner, method))))
            yield

    def _timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._phase, started = name if name in PHASES else self._phase, time.perf_counter()
            result = function(*args, **kwargs)
            seconds, step = time.perf_counter() - started, self.steps[-1]
            step[self._phase] += seconds if name in PHASES else -seconds
            if name not in PHASES:
                step[f"{self._phase}: {name}"] += seconds
            elif name == "weights to the engine":
                self.steps.append(Counter())
            return result

        return timed


def flops_a_second(size: int = 2048) -> float:
    """The best that a large float32 product reaches, through MKL or oneDNN."""
    a, b, fastest = torch.randn(size, size), torch.randn(size, size), float("inf")
    for product in [torch.nn.functional.linear, matmul._onednn] * 6:
        started = time.perf_counter()
        product(a, b)
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * size**3 / fastest
