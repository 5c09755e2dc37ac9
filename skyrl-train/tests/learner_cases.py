"""What the tests of sharded learners do, on each rank and in one process alike."""

import importlib
import os
import signal
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import numpy.ma
import peft.helpers  # noqa: F401
import tiny
import torch
import torch.distributed as dist
from stored_shards import read_whole

from skyrl_train import load_config
from skyrl_train.algorithms import LossTerms, register_policy_loss
from skyrl_train.checkpoints import shards, tensors
from skyrl_train.config import AlgorithmConfig
from skyrl_train.entrypoints import servers
from skyrl_train.learners.base import Example, Objective
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models.loading import import_bitsandbytes, skeleton
from skyrl_train.packing import Support, TokenSequence
from skyrl_train.setup.context import open_context
from skyrl_train.setup.learners import build_fsdp, build_learners, build_plain

# Done before the ranks fork, or every case would spend seconds on these imports.
import_bitsandbytes()
importlib.import_module("skyrl_train.learners.fsdp.loading")
for architecture in tiny.ARCHITECTURES:
    skeleton(tiny.config(architecture))

ALGORITHM = AlgorithmConfig(clip_cov={"clip_ratio": 0.2, "clip_cov_lb": 0}, kl_cov={"kl_cov_frac": 0.2})
REGULAR = Objective("regular", "token_mean", ALGORITHM, 0.8)
# Three pairs, with shared prompts, branching episodes and one without advantage.
EPISODES = [
    ([TokenSequence([5, 6, 7, 8, 9], [2, 3, 4]), TokenSequence([5, 6, 20, 21, 22, 23], [4, 5])], 1.0),
    ([TokenSequence([5, 6, 7, 10], [2, 3])], 0.0),
    ([TokenSequence([11, 12, 13, 14, 15, 16], [2, 3, 5])], -2.0),
    ([TokenSequence([11, 12, 17], [2]), TokenSequence([30, 31, 32], [1, 2])], 0.5),
    ([TokenSequence([*range(3, 14), 2], [9, 10, 11])], 1.5),
    ([TokenSequence([*range(3, 12), 40, 41, 2], [9, 10, 11])], -1.0),
]


def _uncertain_half(batch, lengths, config):
    return batch.entropy > batch.entropy.quantile(0.5)


@register_policy_loss("uncertain_half", figures=_uncertain_half, needs_entropy=True)
def uncertain_half(inputs, config):
    loss = -inputs.figures * inputs.advantages * inputs.logprobs - inputs.entropy.square()
    return LossTerms(loss, metrics={"kept": inputs.figures, "entropy": inputs.entropy})


def batch():
    random, examples = torch.Generator().manual_seed(0), []
    for paths, advantage in EPISODES:
        noise = 0.3 * torch.randn(6, sum(len(path.targets) for path in paths), generator=random)
        examples.append(
            Example(paths, torch.full_like(noise[0], advantage), *(noise[:3] - 3.8), noise[3].exp(), *noise[4:])
        )
    return examples


def with_traces(examples):
    """With made-up sets, and routes for the tiny MoE that depend only on a token's id."""

    def traced(path):
        sets = [[path.ids[at], 0, 1, 33 + len(path.ids) % 5] for at in path.targets]
        routes = [[[-1, -1], [token % 4, (token + 1) % 4]] for token in path.ids[:-1]]
        return replace(path, support=Support.of(sets), routes=np.array(routes, np.int16))

    return [replace(example, paths=[*map(traced, example.paths)]) for example in examples]


def context_of(folder, *settings):
    fixed = ["trainer.device=cpu", "generator.kv_cache_tokens=64", "trainer.max_tokens_per_micro_batch=16"]
    return open_context(load_config([f"trainer.policy.model.path={folder}", *fixed, *settings]), ["ref", "critic"])


def make(folder, *settings, role="policy"):
    """Sharded on a rank, plain in the test's own process."""
    return (build_fsdp if dist.is_initialized() else build_plain)(context_of(folder, *settings), role)


def saved(learner):
    """The checkpoint's tensors, on rank 0."""
    with tempfile.TemporaryDirectory() as own:
        folders = [Path(own)]
        if dist.is_initialized():
            dist.broadcast_object_list(folders)
        learner.save(folders[0])
        return read_whole(folders[0]) if folders[0] == Path(own) else {}


def update(learner, examples=None, objective=REGULAR, lr=0.0):
    """The pass, the norm and the gradient, which is the first moment if `adam_betas` starts with 0."""
    result = learner.forward_backward(batch() if examples is None else examples, objective)
    norm = learner.optim_step(lr)
    return result, norm, {name[:-8]: each for name, each in saved(learner).items() if name.endswith(":exp_avg")}


def gradients(folder, *settings, role="policy", objectives=(REGULAR,), examples=None, start=None, lr=0.0):
    """An `update` for each objective, from the model's weights or those of the checkpoint `start`."""
    plain = [f"trainer.{role}.optimizer_config.{key}" for key in ("adam_betas=[0,0.9]", "max_grad_norm=0")]
    learner = make(folder, *settings, *plain, role=role)
    if start is not None:
        learner.load(start)
    return [update(learner, examples, objective, lr) for objective in objectives]


def train(folder, *settings, role="policy", steps=1, load=None, save=None, export=None):
    """The norms, the scores after the last step, and the state."""
    learner = make(folder, *settings, role=role)
    if load is not None:
        learner.load(load)
    learner.forward(batch(), 1.0)  # which must leave no stale weights behind
    norms = [update(learner, lr=1e-3)[1] for _ in range(steps)]
    if save is not None:
        learner.save(save)
    if export is not None:
        learner.export(export / "model")
        if learner.adapter is not None:
            learner.export_adapter(export / "adapter")
    return norms, torch.cat(learner.forward(batch(), 1.0).scores), saved(learner)


def weights(folder, *settings, load):
    learner = make(folder, *settings)
    learner.load(load)
    return dict(learner.weights())


def weights_and_moments(folder, *settings, load):
    learner = make(folder, *settings)
    learner.load(load)
    return saved(learner)


def reference_scores(folder, *settings, own_ranks=False):
    """Before and after an update of the policy, and that update's norm."""
    context, ranks = context_of(folder, *settings), dist.get_world_size() if dist.is_initialized() else 1
    groups = [["policy"], ["ref"]] if own_ranks else [["policy", "ref"]]
    learner, reference = (each for roles in groups for each in build_learners(context, roles, ranks).values())
    before = torch.cat(reference.forward(batch(), 1.0).scores)
    norm = update(learner, lr=0.01)[1]
    return before, torch.cat(reference.forward(batch(), 1.0).scores), norm


def distilled(folder, *settings, teacher):
    """An `update` on the exact KL from a teacher that is split as the policy is."""
    plain = [f"trainer.policy.optimizer_config.{key}" for key in ("adam_betas=[0,0.9]", "max_grad_norm=0")]
    alike = [each.replace(".policy.", ".teacher.") for each in settings if "parallel_size" in each]
    config = context_of(folder, *settings, *plain, *alike, f"trainer.teacher.model={teacher}").config
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    policy = build_learners(open_context(config, ["teacher"]), ["policy", "teacher"], ranks)["policy"]
    return [update(policy, objective=replace(REGULAR, teacher_coef=0.5))]


def held(folder, *settings):
    """The numbers in this rank's shares of the weights."""
    return sum(weight.to_local().numel() for weight in make(folder, *settings).model.parameters())


def after_a_failure(folder, action, target):
    """The error of `save`, `load` or `export`, and the norm of an update after it."""
    learner = make(folder)
    try:
        getattr(learner, action)(target[dist.get_rank()])
    except Exception as error:
        return error, update(learner)[1]
    return None, None


def saved_in_the_background(folder, *settings, target):
    """The state at a save, whose files are written only after another update."""
    learner, go = make(folder, *settings), threading.Event()
    update(learner, lr=0.01)
    state, write = saved(learner), tensors.write_files
    with mock.patch.object(tensors, "write_files", lambda *given: go.wait(200) and write(*given)):
        writing = learner.save(target, background=True)
        learner.forward_backward(batch(), REGULAR)
        learner.optim_step(0.01)
        assert not writing.done()
        go.set()
        writing.result(200)
    return state


def serve_until_killed(settings, port, victim, step, files):
    """The `trainer` command. The `victim` is killed in that step's save, with so many of its files written."""
    write = tensors.write_files

    def dying(folder, rank, own):
        if rank == victim and folder.parent.name == f".global_step_{step}.partial":
            assert len(own) > 2
            write(folder, rank, own[:files])
            os.kill(os.getpid(), signal.SIGKILL)
        write(folder, rank, own)

    tensors.write_files, shards.LEAST_FILE_BYTES = dying, 2**14
    _serve(settings, port)


def serve_until_stuck(settings, port):
    """The `trainer` command. Rank 1 never reaches the collective of an optimizer step."""
    if dist.get_rank() == 1:
        TorchLearner.optim_step = lambda *given: threading.Event().wait()
    _serve(settings, port)


def _serve(settings, port):
    servers.join_ranks, os.environ["RANK"] = lambda *joined: None, str(dist.get_rank())
    servers.run_trainer(load_config(settings), "127.0.0.1", port)


def not_finite(folder):
    """The norms of a bad update and of the next, and the count of steps."""
    learner, examples = make(folder), batch()
    examples[0].advantages[0] = torch.inf
    return update(learner, examples, lr=0.01)[1], update(learner)[1], learner.updates


def small_updates(folder):
    learner = make(folder, "trainer.dtype=bfloat16")
    weight = learner.model.model.norm.weight
    weight.detach().to_local().fill_(1.0)
    for _ in range(100):
        weight.grad.to_local().fill_(0.01)
        learner.optim_step(1e-6)
    return learner.weights()["model.norm.weight"]


@register_policy_loss("fails_on_large_advantages")
def _fails(inputs, config):
    if (inputs.advantages == 1.5).any():
        raise ValueError("too large")
    return LossTerms(-inputs.advantages * inputs.logprobs)
