"""What the loop costs with 10,000 episodes in flight, and its memory over 2,000 steps with failing episodes.

    python benchmarks/async_overhead.py cost
    python benchmarks/async_overhead.py memory

`cost` is a whole run but for the tensors: the engine answers at once and the learner's scores are constants.
"""

import argparse
import asyncio
import random
import tempfile
import time
from unittest import mock

import psutil
import torch
from async_runs import print_table, run, tiny_model

from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.rollout import Sample
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.learners.base import ForwardOutput
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.methods.rl import Reinforcement

IN_FLIGHT = 10000


class Crowded(BaseTextEnv):
    """No episode ends before 10,000 are in flight."""

    never_blocks, waiting, full = True, 0, asyncio.Event()

    def __init__(self, env_config, extras):
        super().__init__()

    @classmethod
    def generate_rows(cls, split, count):
        return ({"prompt": f"say {index}"} for index in range(count))

    async def step(self, action):
        Crowded.waiting += 1
        if Crowded.waiting == IN_FLIGHT:
            self.full.set()
        await self.full.wait()
        return {"observations": [], "reward": random.random(), "done": True}


class Flaky(Crowded):
    """One episode in ten raises or never returns."""

    never_blocks = True

    async def step(self, action):
        if (luck := random.random()) < 0.05:
            raise ConnectionError("refused")
        await asyncio.sleep(10**6 if luck < 0.1 else 0)
        return {"observations": [], "reward": random.random(), "done": True}


def watched(env, model, read, *settings):
    """The run's metrics, with what `read` gives each time that weights are published, and before the first step."""
    publish, readings = Reinforcement.publish, []

    async def publish_and_read(method, version):
        readings.append(read())
        return await publish(method, version)

    with mock.patch.object(Reinforcement, "publish", publish_and_read):
        return readings, run(
            f"trainer.policy.model.path={model}",
            f"environment.env_class=__main__:{env}",
            f"data.train_data=generated:__main__:{env}:train:5000",
            "generator.sampling_params.max_generate_length=4",
            "generator.kv_cache_tokens=4096",
            "trainer.max_staleness=4",
            *settings,
        )


def cost(model, steps):
    async def sample(engine, prompt_ids, params):
        return Sample([7] * 4, [-1.0] * 4, [engine._version] * 4, "length")

    def score(learner, examples, unused):
        return ForwardOutput(
            [*torch.full((len(examples), 4), -1.0)] if len(examples) > 1 else [examples[0].sampler_logprobs], 1, 0
        )

    instant = mock.patch.multiple(TorchLearner, forward=score, forward_backward=score, optim_step=lambda *_: 0.0)
    with instant, mock.patch.object(NativeEngine, "sample", sample):
        settings = [
            "trainer.asynchrony.mode=fixed",
            "trainer.train_batch_size=250",
            f"trainer.max_training_steps={steps}",
        ]
        readings, lines = watched("Crowded", model, lambda: (time.perf_counter(), time.process_time()), *settings)
    episodes = sum(line["episodes/Crowded/count"] for line in lines)
    wall, cpu = (1000 * (last - first) / episodes for first, last in zip(readings[0], readings[-1], strict=True))
    print(f"{episodes} episodes, {IN_FLIGHT} at once: {wall:.3f} ms of wall time and {cpu:.3f} ms of CPU time each")


def memory(model, steps):
    settings = ["trainer.train_batch_size=2", "generator.n_samples_per_prompt=4", "generator.env_timeout=0.1"]
    settings += [f"trainer.max_training_steps={steps}", "trainer.episode_retries=0"]
    readings, lines = watched(
        "Flaky", model, lambda: (psutil.Process().memory_info().rss, len(asyncio.all_tasks())), *settings
    )
    marks = range(steps // 10, steps + 1, steps // 10)
    print_table(
        ["Step", "Resident MiB", "Tasks"], [[at, f"{readings[at][0] / 2**20:.1f}", readings[at][1]] for at in marks]
    )
    totals = {key: sum(line[f"episodes/Flaky/{key}"] for line in lines) for key in ("count", "errors", "timeouts")}
    print("Of {count} episodes, {errors} raised and {timeouts} hung.".format(**totals))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cost", "memory"])
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    measure, steps = {"cost": (cost, 15), "memory": (memory, 2000)}[options.what]
    with tempfile.TemporaryDirectory() as folder:
        measure(tiny_model(folder), options.steps or steps)
