"""The staleness score, the controller that holds it, and the batches that are composed."""

import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import virtual_clock

from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.rollout.buffer import compose, deal
from skyrl_train.rollout.prompt_queue import PromptRef
from skyrl_train.rollout.staleness import Staleness, StalenessController


def test_the_score():
    """The sampler draws each of two tokens half the time, and the policy gives them 0.6 and 0.4."""
    found = Staleness.of(torch.tensor([0.5, 0.5]).log(), torch.tensor([0.6, 0.4]).log(), torch.tensor([1, 2]))
    kl = 0.5 * math.log(0.5 / 0.6) + 0.5 * math.log(0.5 / 0.4)
    assert found == pytest.approx((kl, 0.04, 1.5), rel=1e-4)
    assert found.score == pytest.approx(0.4 * kl / 0.1 + 0.3 * 0.04 / 2 + 0.3 * 1.5 / 5, rel=1e-4)
    assert Staleness(math.nan, math.inf, 50).score == 1


def follow(pacer, per_batch, steps):
    """A run whose score is proportional to how far it ran ahead two steps earlier."""
    distances = [pacer.ahead / 100] * 2
    for _ in range(steps):
        pacer.observe(per_batch * distances[-2])
        distances.append(pacer.ahead / 100)
    return distances[2:]


def pacer(bound=4):
    return StalenessController(TrainerConfig(max_staleness=bound, train_batch_size=100))


@pytest.mark.parametrize(("bound", "per_batch"), [(4, 0.06), (4, 0.1), (4, 0.15), (16, 0.06), (2, 0.1)])
def test_it_settles_at_the_target(bound, per_batch):
    scores = [per_batch * distance for distance in follow(pacer(bound), per_batch, 100)[-20:]]
    assert scores == pytest.approx([TrainerConfig().asynchrony.target] * 20, abs=0.005)


def test_a_long_time_at_a_limit_winds_nothing_up():
    briefly, long = pacer(), pacer()
    assert follow(briefly, 0, 50)[-1] == follow(long, 0, 5000)[-1] == 3.6
    assert follow(briefly, 0.1, 30) == follow(long, 0.1, 30)


def test_it_falls_back_to_synchronous_steps_and_recovers():
    assert 0 in follow(controller := pacer(), 1, 3)
    assert follow(controller, 0.06, 30)[-1] > 1


def groups(*pairs):
    return [SimpleNamespace(ref=PromptRef(0, at), version=pair[0], length=pair[1]) for at, pair in enumerate(pairs)]


def test_a_batch_takes_the_oldest_and_then_an_even_spread_of_lengths():
    pool = groups((7, 1), (5, 100), *((6, length) for length in range(1, 10)))
    assert [(group.version, group.length) for group in compose(pool, 4)] == [(5, 100), (6, 2), (6, 5), (6, 8)]


def test_mini_batches_are_balanced_in_length():
    dealt = [group.length for group in deal(groups(*((0, length) for length in (1, 2, 3, 7, 8, 9))), 2)]
    assert [sum(dealt[at : at + 2]) for at in (0, 2, 4)] == [10, 10, 10]


def test_the_simulated_cluster_is_kept_busy():
    simulate = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "async_simulation.py"))["simulate"]
    adaptive, synchronous = (virtual_clock.run(simulate(mode, 64)) for mode in ("adaptive", "synchronous"))
    assert adaptive["utilisation"] >= 0.9 and adaptive["oldest"] <= 4
    assert synchronous["utilisation"] < 0.5 and synchronous["oldest"] == 0
