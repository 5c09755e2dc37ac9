"""Importing this makes Megatron-Core run on a CPU, over gloo. It also serves as a `trainer.plugins` file.

Megatron-Core's modules get a `torch` that takes "cuda" for "cpu", has no streams, and gathers uneven parts. Of its own
code, only what saves random states and copies counts to the host is replaced.
"""

import contextlib
import functools
import importlib
import sys
import types
import warnings

import torch
import torch.distributed as dist


class _Stream:
    """Or an event. On a CPU, work is done when its call returns."""

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass

    def record_event(self):
        return self


class _Like(types.ModuleType):
    def __init__(self, module, **changes):
        super().__init__(module.__name__)
        vars(self).update(changes, __getattr__=functools.partial(getattr, module))


def _on_cpu(factory):
    def make(*sizes, **options):
        return factory(*sizes, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {}))

    return make


def _already_on_host(tensor, as_numpy=False, record_stream=False):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _all_gather(parts, own, group):
    """NCCL takes parts of different sizes, and gloo does not."""
    parts[group.rank()].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def _reduce_scatter(own, parts, group):
    """Likewise."""
    whole = torch.cat(parts)
    dist.all_reduce(whole, group=group)
    own.copy_(whole.split([*map(len, parts)])[group.rank()])


def _patch():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that Transformer Engine and Apex are not installed
        for name in ("models.gpt", "distributed", "optimizer", "pipeline_parallel", "transformer.moe.moe_layer"):
            importlib.import_module(f"megatron.core.{name}")
    cuda = _Like(
        torch.cuda,
        current_device=lambda: "cpu",
        Stream=_Stream,
        current_stream=_Stream,
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=lambda: None,
        is_current_stream_capturing=lambda: False,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("empty", "ones", "tensor", "zeros")}
    distributed = _Like(dist, all_gather=_all_gather, reduce_scatter=_reduce_scatter)
    without_gpu = _Like(torch, cuda=cuda, distributed=distributed, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            module.torch = without_gpu

    random = sys.modules["megatron.core.tensor_parallel.random"]  # nothing is drawn: there is no dropout
    random.get_cuda_rng_tracker().fork = lambda *name: contextlib.nullcontext()
    random._get_cuda_rng_state = random._set_cuda_rng_state = lambda *state, **options: None
    sys.modules["megatron.core.transformer.moe.token_dispatcher"].maybe_move_tensor_to_cpu = _already_on_host
    torch.Tensor.cuda = lambda self: self
    torch.nn.Parameter.type = lambda self: torch.Tensor.type(self).replace("torch.", "torch.cuda.")


_patch()
