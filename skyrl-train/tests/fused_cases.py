"""Steps of a learner with its layers compiled or not, in one process or on each rank, and on any device."""

import contextlib
from unittest import mock

import device_cases as cases
import torch
import torch.distributed as dist

from skyrl_train.config.placement import Parallelism
from skyrl_train.config.trainer import LoraConfig
from skyrl_train.learners.base import Example
from skyrl_train.learners.fsdp.loading import ShardedLoader
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models import fused_layers
from skyrl_train.models.loading import load_policy
from skyrl_train.models.lora import add_adapter
from skyrl_train.models.source import open_model
from skyrl_train.packing import TokenSequence


@contextlib.contextmanager
def compiling(device):
    """Makes learners compile on this device, or with None on none. Gives their compiler, which is a new one."""
    with (
        mock.patch.multiple(fused_layers, DEVICE_TYPE=device and device.type, COMPILER=fused_layers.Compiler()),
        (
            mock.patch("torch.cuda.is_available", lambda: False)
            if device == torch.device("cpu")
            else contextlib.nullcontext()
        ),
    ):
        yield fused_layers.COMPILER


def learner_of(folder, device, execution, rank=0, **parallelism):
    lora, sharding = LoraConfig(rank=rank), None
    if dist.is_initialized():
        loader = ShardedLoader(folder, open_model(folder).config, Parallelism(**parallelism), device, execution.dtype)
        model, adapter, sharding = loader.trainable(lora, seed=0)
    else:
        model = load_policy(folder, device)
        adapter = add_adapter(model, lora, seed=0) if rank else None
    return TorchLearner(model, cases.OPTIMIZER, execution, adapter, sharding=sharding)


def examples_of(tokens):
    """Two sequences, whose tree has this many nodes and one more."""
    ids = torch.randint(3, 40, (tokens + 2,), generator=torch.Generator().manual_seed(tokens)).tolist()
    paths = [ids[: tokens + 1], ids[: tokens // 2 + 1] + [1, 2]]
    return [Example([TokenSequence(each, range(1, len(each)))], torch.ones(len(each) - 1)) for each in paths]


def step(learner, examples):
    """The logprobs with gradients on and off, and this rank's share of the gradient. No weight changes."""
    trained = torch.cat(learner.forward_backward(examples, cases.OBJECTIVE).scores)
    grads = [each.grad for each in learner.model.parameters() if each.requires_grad]
    gradient = torch.cat([(each.to_local() if dist.is_initialized() else each).flatten().cpu() for each in grads])
    learner.optim_step(0.0)
    return trained, torch.cat(learner.forward(examples).scores), gradient


def assert_equal(found, expected, dtype=torch.float32):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < (1e-4 if dtype == torch.float32 else 0.05) * theirs.norm()


def compare(folder, device, execution, rank=0, **parallelism):
    """Asserts that compiling changes nothing, and that no later number of tokens compiles anything."""
    with compiling(None):
        plain = learner_of(folder, device, execution, rank, **parallelism)
    with compiling(device) as compiler:
        ours = learner_of(folder, device, execution, rank, **parallelism)
        for at, tokens in enumerate([40, 2, 15, 31, 47, 300]):
            expected = step(plain, examples_of(tokens))
            with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
                assert_equal(step(ours, examples_of(tokens)), expected, execution.dtype)
    assert compiler.works and len({key[0] for key in compiler._proved}) == 6
