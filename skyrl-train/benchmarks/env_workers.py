"""What worker processes cost and give. Run `python benchmarks/env_workers.py [episode|grader|quickstart]...`.

The two sides of each comparison take turns, so that the machine's drift falls on both.
"""

import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from skyrl_gym.data import read_rows
from skyrl_gym.envs import reward_env
from skyrl_gym.isolation import Workers
from skyrl_gym.rollout import ChatFormat, Sample, run_episode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICKSTART = Path(__file__).parents[1] / "examples/quickstart.toml"
QUICKSTART_EPISODES = 32  # in a step

plain = reward_env(lambda reply: len(reply))
burning = reward_env(lambda reply: sum(number * number for number in range(1_000_000)) % 2)


class Instant:
    def __init__(self, ids):
        self.reply = Sample(ids, [0.0] * len(ids), [0] * len(ids), "stop")

    async def sample(self, prompt_ids, params):
        return self.reply


def batch_seconds(env, counts, at_once, rounds):
    """The median time of a batch of one-turn episodes with an instant sampler, for each number of workers."""
    from transformers import AutoTokenizer

    chat, row = ChatFormat(AutoTokenizer.from_pretrained(MODEL)), read_rows("generated:smallest_number:train:1")[0]
    arguments = {"extras": row.extras, "sampler": Instant([*chat.encode("12"), *chat.end_ids]), "chat": chat}

    async def measure():
        pools, times = {count: Workers(count) for count in counts if count}, {count: [] for count in counts}
        for _ in range(rounds + 1):
            for count in counts:
                with pools[count].in_use() if count else contextlib.nullcontext():
                    started = time.perf_counter()
                    played = await asyncio.gather(*(run_episode(env, row.prompt, **arguments) for _ in range(at_once)))
                    times[count].append(time.perf_counter() - started)
                assert not any(trajectory.failure for trajectory in played)
        for pool in pools.values():
            pool.close()
        return [statistics.median(each[1:]) for each in times.values()]  # the first round starts the workers

    return asyncio.run(measure())


def episode():
    for name, env in (("smallest_number", "smallest_number"), ("a reward function", f"{__file__}:plain")):
        for at_once, rounds in ((1, 500), (256, 15)):
            here, there = (1000 * seconds / at_once for seconds in batch_seconds(env, (0, 1), at_once, rounds))
            print(f"{name}, {at_once} at once: a worker adds {there - here:+.2f} ms to an episode of {here:.2f} ms")


def grader():
    one, two = batch_seconds(f"{__file__}:burning", (1, 2), 32, 5)
    print(f"32 graders that burn CPU: {one:.2f} s on one worker, {two:.2f} s on two, {one / two:.2f} times as fast")


def quickstart():
    """Both sides compute the same bits, so their steps can be compared in pairs."""
    from skyrl_train import load_config, train

    steps = {0: [], 1: []}
    for count in (0, 1, 1, 0):
        with tempfile.TemporaryDirectory() as folder:
            own = [f"generator.env_workers={count}", f"trainer.output_dir={folder}", "trainer.max_training_steps=5"]
            metrics = train(load_config(["@", str(QUICKSTART), "data.val_data=[]", *own])).metrics
        steps[count] += [line["timing/step"] for line in metrics if line["step"] > 1]
    step = statistics.median(steps[0])
    ratios = sorted(there / here - 1 for here, there in zip(*steps.values(), strict=True))
    here, there = batch_seconds("smallest_number", (0, 1), QUICKSTART_EPISODES, 50)
    added = there - here
    print(f"a worker adds {1000 * added:.1f} ms to the episodes of a step of {step:.2f} s, or {added / step:.2%}")
    print(f"whole steps with a worker: median {statistics.median(ratios):+.1%}, {ratios[0]:+.1%} to {ratios[-1]:+.1%}")


if __name__ == "__main__":
    BENCHMARKS = {each.__name__: each for each in (episode, grader, quickstart)}
    if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
        sys.exit(f"there is no benchmark {', '.join(unknown)}; give any of {', '.join(BENCHMARKS)}")
    for chosen in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[chosen]()
