"""Times the gradient of 8-turn episodes trained step-wise: as prefix trees, and as one sequence a turn."""

import argparse
import random
import time

import torch
from workloads import MODEL

from skyrl_gym.rollout import Context, Sample, Trajectory, Turn
from skyrl_train.compute import tune_allocator
from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.methods.examples import paths_of
from skyrl_train.models.loading import load_policy
from skyrl_train.models.matmul import bound_kernel_caches

EPISODES, TURNS = 4, 8  # one group
PROMPT, REPLY, OBSERVATION = 96, 24, 24  # tokens


def examples() -> list[Example]:
    """Random ids, so that only the prompt and an episode's own history are shared."""
    draw = random.Random(0)
    prompt, turns = draw.choices(range(100, 40_000), k=PROMPT), []
    for _ in range(EPISODES):
        trajectory, advantage = Trajectory(), draw.gauss(0, 1)
        context = Context(prompt)
        for turn in range(TURNS):
            reply = Sample(draw.choices(range(100, 40_000), k=REPLY), [0.0] * REPLY, [0] * REPLY, "stop")
            trajectory.turns.append(Turn(context, reply))
            context = Context(draw.choices(range(100, 40_000), k=OBSERVATION), turn, len(context) + REPLY)
        turns += [Example([path], torch.full((REPLY,), advantage)) for path in paths_of(trajectory, step_wise=True)]
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="times that the two sides alternate")
    rounds = parser.parse_args().rounds
    tune_allocator()
    bound_kernel_caches()
    learner = TorchLearner(load_policy(MODEL, torch.device("cpu")), OptimizerConfig(), Execution())
    turns, objective = examples(), Objective("regular", "token_mean", AlgorithmConfig())
    # The same learner and kernels on both sides. Given one turn at a time, it has nothing to share.
    sides = {"tree": [turns], "one sequence a turn": [[turn] for turn in turns]}
    learner.forward_backward(turns[:TURNS], objective)  # warms up
    seconds, tokens, gradients = dict.fromkeys(sides, 0.0), {}, {}
    for _ in range(rounds):
        for name, calls in sides.items():
            learner.model.zero_grad(set_to_none=False)
            started = time.perf_counter()
            tokens[name] = sum(learner.forward_backward(call, objective).computed for call in calls)
            seconds[name] += (time.perf_counter() - started) / rounds
            # Every turn has as many tokens, so the mean of the calls' means is the mean over all tokens.
            gradients[name] = torch.cat([weight.grad.flatten() for weight in learner.model.parameters()]) / len(calls)
    for name in sides:
        print(f"{name}: {seconds[name]:.1f} s, {tokens[name]} tokens computed")
    tree, plain = (gradient.double() for gradient in gradients.values())
    print(f"ratio: {seconds['one sequence a turn'] / seconds['tree']:.2f}")
    print(f"relative difference of the gradients: {(tree - plain).norm() / plain.norm():.1e}")


if __name__ == "__main__":
    main()
