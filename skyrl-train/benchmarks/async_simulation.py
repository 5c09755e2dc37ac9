"""A SIMULATION of large runs: the real controller and buffer, on a virtual clock, with modelled engines and learners.

    python benchmarks/async_simulation.py [--gpus 64 1024] [--episodes-per-gpu 48]

No GPU is measured. The constants below are the assumptions, and docs/benchmarks.md explains them.
"""

import argparse
import asyncio
import heapq
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import virtual_clock

from skyrl_train.config.trainer import TrainerConfig
from skyrl_train.dataset.order import Cursor
from skyrl_train.rollout.scheduler import RolloutScheduler
from skyrl_train.rollout.staleness import Staleness

MEDIAN, SIGMA, LONGEST = 2000, 1.0, 32000  # tokens a reply
GROUP, BOUND = 8, 4
SLOTS_PER_GPU, DECODED = 16, 40  # replies at once; tokens a second for each, however many slots are in use
TRAINED = 2000  # tokens a second and GPU
SAMPLING_SHARE = 0.75  # of the GPUs. A synchronous run samples on all of them, and then trains on all.
PUBLISH_SECONDS = 10  # in which engines and learners both stand still
KL_PER_VERSION = 0.002
WARM_UP, STEPS = 10, 30  # the first steps are not measured
MODES = ("synchronous", "fixed", "april", "adaptive")


@dataclass
class Replies:
    """Stands in for a `TrainingGroup`."""

    ref: tuple
    version: int
    spans: np.ndarray  # when each reply began and ended, on the engines' clock
    length: int
    scored: bool = True
    uniform: bool = False
    metrics: dict = field(default_factory=dict)


class Engines:
    """One queue for all slots, first come first served. Their clock stands still while they take weights."""

    def __init__(self, slots):
        self.slots, self._free = slots, [0.0] * slots
        self.started, self.publications = {}, [0.0]
        self._paused, self._random = 0.0, np.random.default_rng(0)

    def now(self):
        return max(asyncio.get_running_loop().time() - self._paused, self.publications[-1])

    async def play(self, refs, version):
        groups = [self._schedule(ref, version) for ref in refs]
        end = max(group.spans.max() for group in groups)
        while (left := end + self._paused - asyncio.get_running_loop().time()) > 1e-6:
            await asyncio.sleep(left)
        return groups

    async def publish(self):
        self.publications.append(self.now())
        self._paused += PUBLISH_SECONDS
        await asyncio.sleep(PUBLISH_SECONDS)

    def version_gaps(self, groups):
        """The mean and the largest, over tokens."""
        spans = np.concatenate([group.spans for group in groups])
        before = np.array([(spans.clip(max=moment) @ [-1, 1]).sum() for moment in self.publications])
        return before.sum() / (spans @ [-1, 1]).sum(), int((before > 0).sum())

    def busy(self, since, until):
        """In slot-seconds. Work that was given up does not count, and keeps its slots to the end."""
        return (np.concatenate([*self.started.values()]).clip(since, until) @ [-1, 1]).sum()

    def _schedule(self, ref, version):
        lengths = np.minimum(self._random.lognormal(np.log(MEDIAN), SIGMA, GROUP), LONGEST).astype(int)
        spans, now = [], self.now()
        for length in lengths.tolist():
            start = max(now, self._free[0])
            heapq.heapreplace(self._free, end := start + length / DECODED)
            spans.append((start, end))
        self.started[ref] = np.array(spans)
        return Replies(ref, version, self.started[ref], int(lengths.sum()))


async def simulate(mode, gpus, episodes_per_gpu=48):
    synchronous, clock = mode == "synchronous", asyncio.get_running_loop().time
    sampling = gpus if synchronous else round(gpus * SAMPLING_SHARE)
    training = gpus if synchronous else gpus - sampling
    keys = {} if synchronous else {"max_staleness": BOUND, "asynchrony": {"mode": mode}}
    config = TrainerConfig(train_batch_size=gpus * episodes_per_gpu // GROUP, max_training_steps=10 * STEPS, **keys)
    engines = Engines(sampling * SLOTS_PER_GPU)
    controller, cursor, steps = RolloutScheduler(config, engines), Cursor(10**6, 0), []
    for version in range(STEPS):
        began = clock(), engines.now()
        rollouts, data_state = await controller.take(cursor, version)
        gap, oldest = engines.version_gaps(rollouts.kept)
        tokens, cursor = sum(group.length for group in rollouts.kept), data_state.cursor
        await asyncio.sleep(tokens / (TRAINED * training))
        controller.commit(
            data_state, rollouts.ended, Staleness(KL_PER_VERSION * gap, 2 * KL_PER_VERSION * gap, gap).score
        )
        await engines.publish()
        controller.advance(version + 1)
        steps.append((*began, tokens, gap, oldest))
    began, engines_began, tokens, gaps, oldest = np.array(steps[WARM_UP:]).T
    seconds = clock() - began[0]
    used = engines.busy(engines_began[0], engines.now()) / SLOTS_PER_GPU + tokens.sum() / TRAINED
    await controller.close()
    return {
        "utilisation": used / (gpus * seconds),
        "tokens_per_gpu_second": tokens.sum() / (gpus * seconds),
        "version_gap": gaps.mean(),
        "oldest": oldest.max(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", nargs="+", type=int, default=[64, 256, 1024])
    parser.add_argument("--episodes-per-gpu", type=int, default=48, help="in a batch")
    options = parser.parse_args()
    print("Simulated, not measured.\n")
    print("| GPUs | Mode | Utilisation | Tokens a GPU-second | Mean version gap | Largest |\n|---|---|---|---|---|---|")
    row = "| {} | {} | {utilisation:.1%} | {tokens_per_gpu_second:.0f} | {version_gap:.1f} | {oldest:.0f} |"
    for gpus in options.gpus:
        for mode in MODES:
            print(row.format(gpus, mode, **virtual_clock.run(simulate(mode, gpus, options.episodes_per_gpu))))


if __name__ == "__main__":
    main()
