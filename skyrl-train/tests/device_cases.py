"""What the tests in `gpu/` run, in one process or on each rank. It imports the learners and nothing above them."""

import tiny
import torch
import torch.distributed as dist

from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.placement import Parallelism
from skyrl_train.config.trainer import LoraConfig, OptimizerConfig
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.fsdp.loading import ShardedLoader
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models.loading import load_policy
from skyrl_train.models.source import open_model
from skyrl_train.packing import TokenSequence

OBJECTIVE = Objective("cross_entropy", "token_mean", AlgorithmConfig())
# So that after a step, the first moment is the gradient.
OPTIMIZER = OptimizerConfig(adam_betas=(0, 0.9), max_grad_norm=0)


def paths():
    """Two groups, one of which forks twice. Their tree spans several of FlexAttention's blocks."""
    ids = torch.randint(3, len(tiny.TOKENS), (6, 300), generator=torch.Generator().manual_seed(0)).tolist()
    prompt, turn = ids[0][:270], ids[1][:40]
    sequences = [prompt + turn + ids[2][:130], prompt + turn + ids[3][:5], prompt + ids[4][:70], ids[5][:20]]
    return [TokenSequence(each, range(len(each) - 15, len(each))) for each in sequences]


def examples():
    return [
        Example([path], torch.full((15,), advantage))
        for path, advantage in zip(paths(), (1.0, -1.0, 0.5, 2.0), strict=True)
    ]


def learner_of(folder, device, execution, **parallelism):
    if not dist.is_initialized():
        return TorchLearner(load_policy(folder, device), OPTIMIZER, execution)
    loader = ShardedLoader(folder, open_model(folder).config, Parallelism(**parallelism), device, execution.dtype)
    model, _, sharding = loader.trainable(LoraConfig(), seed=0)
    return TorchLearner(model, OPTIMIZER, execution, sharding=sharding)


def step_and_resume(folder, device, dtype, output, **parallelism):
    """The logprobs before a step, and those of another learner that loaded its checkpoint. It also exports."""
    first, second = (learner_of(folder, device, Execution(480, dtype), **parallelism) for _ in range(2))
    before = torch.cat(first.forward_backward(examples(), OBJECTIVE).scores)
    first.optim_step(1e-3)
    writing = first.save(output / "state", background=True)
    first.export(output / "export")
    writing.result(300)
    if dist.is_initialized():
        dist.all_reduce(torch.zeros(1))  # until every rank has written
    second.load(output / "state")
    return before, torch.cat(second.forward(examples(), 1.0).scores)
