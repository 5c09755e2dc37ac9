"""Seconds until SmolLM2-135M reaches a held-out score, in each mode, when episodes have a long-tailed delay.

    python benchmarks/async_modes.py [--results FILE] [--minutes 25]

A few steps without any delay first measure this machine, and the delay is set so that a synchronous step waits as long
as it computes. The clock and every delay stand still during an evaluation. Finished runs are not repeated.
"""

import argparse
import math
import time
from statistics import fmean, median
from unittest import mock

from async_latency import Clock, Delayed, median_for
from async_runs import QUICKSTART, Enough, Results, print_table, run

from skyrl_train.methods.rl import Reinforcement

BOUND = "trainer.max_staleness=4"
MODES = {
    "synchronous": [],
    "adaptive": [BOUND],
    "fixed": [BOUND, "trainer.asynchrony.mode=fixed"],
    "april": [BOUND, "trainer.asynchrony.mode=april"],
}
EPISODES = 32  # a step


class Race:
    """Scores the weights as they are published, before any training episode has used them."""

    def __init__(self, options, clock):
        self.options, self.clock = options, clock
        self.started, self.scores = None, []
        self.collected = None  # when the last batch was
        self.waited = 0.0  # seconds in which a synchronous run neither sampled nor trained

    def patches(self):
        publish, update = Reinforcement.publish, Reinforcement.update

        def note_and_update(*arguments):
            self.collected = time.perf_counter()
            return update(*arguments)

        async def publish_and_score(method, version):
            metrics = await publish(method, version)
            self.started = self.started or self.clock.now()
            metrics["seconds"] = self.clock.now() - self.started
            if version:
                self.waited += metrics["timing/engine_idle"] - (time.perf_counter() - self.collected)
            if version >= self.options.first_score and version % self.options.score_every == 0:
                with self.clock:
                    score = (await method.evaluate(version)).metrics["eval/all/avg_score"]
                self.scores.append({"step": version, "seconds": metrics["seconds"], "score": score})
                if score >= self.options.target:
                    raise Enough
            return metrics

        return mock.patch.multiple(Reinforcement, publish=publish_and_score, update=note_and_update)


def race(options, seed, delay, *settings):
    Delayed.clock = Clock(seed, delay)
    with (watch := Race(options, Delayed.clock)).patches():
        lines = run(
            QUICKSTART,
            "data.train_data=generated:async_latency:Delayed:train:1000",
            f"data.val_data=generated:smallest_number:validation:{options.held_out}",
            "environment.env_class=async_latency:Delayed",
            "trainer.policy.optimizer_config.lr=1e-5",
            f"trainer.max_training_steps={options.steps}",
            f"trainer.seed={seed}",
            *options.overrides,
            *settings,
        )
    reached = next((score for score in watch.scores if score["score"] >= options.target), None)
    kept = (
        "seconds",
        "reward/avg_raw_reward",
        "timing/train",
        "staleness/",
        "control/batches_ahead",
        "rollout/requeued",
    )
    steps = [{key: value for key, value in line.items() if key.startswith(kept)} for line in lines]
    waited = watch.waited / (reached["seconds"] if reached else steps[-1]["seconds"])
    return {"reached": reached, "waited": waited, "scores": watch.scores, "steps": steps}


def calibrate(options):
    quiet = argparse.Namespace(**vars(options) | {"first_score": math.inf, "held_out": 1, "steps": 6})
    steps = race(quiet, 0, 0.0)["steps"][1:]  # at first few episodes have an advantage, and steps are short
    return {"step_seconds": (steps[-1]["seconds"] - steps[0]["seconds"]) / (len(steps) - 1)}


def report(results, options, step_seconds):
    def figure(runs, key):
        return median(each["reached"][key] if each["reached"] else math.inf for each in runs)

    def busy(runs):
        steps = [[step for step in each["steps"] if "seconds" in step] for each in runs]
        return fmean(sum(step["timing/train"] for step in each) / each[-1]["seconds"] for each in steps)

    rows, synchronous = [], results.find(mode="synchronous", target=options.target)
    for mode in MODES:
        if runs := results.find(mode=mode, target=options.target):
            each = ", ".join(f"{each['reached']['seconds']:.0f}" if each["reached"] else "never" for each in runs)
            sooner = f"{figure(synchronous, 'seconds') / figure(runs, 'seconds'):.2f}" if synchronous else ""
            alike = {each["seed"]: figure([each], "seconds") for each in synchronous}
            paired = [alike.get(each["seed"], math.nan) / figure([each], "seconds") for each in runs]
            by_seed = f"{median(paired):.2f} ({', '.join(f'{ratio:.2f}' for ratio in paired)})"
            gaps = [step.get("staleness/version_gap", 0) for each in runs for step in each["steps"]]
            medians = (f"{figure(runs, key):.0f}" for key in ("seconds", "step"))
            rows.append([mode, each, *medians, sooner, by_seed, f"{fmean(gaps):.1f}", f"{busy(runs):.0%}"])
    print(f"To a score of {options.target} on {options.held_out} prompts. A step computes for {step_seconds:.1f} s.")
    ratios = ["Ratio of medians", "Median of ratios"]
    print_table(["Mode", "Seconds by seed", "Median", "Steps", *ratios, "Version gap", "Learner busy"], rows)
    if waits := [each["waited"] for each in synchronous]:
        print(f"The synchronous runs waited for {fmean(waits):.0%} of their time.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", default="outputs/async_modes.jsonl")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no run after so long")
    parser.add_argument("--modes", nargs="+", default=list(MODES), choices=MODES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--target", type=float, default=0.75)
    parser.add_argument("--held-out", type=int, default=32)
    parser.add_argument("--first-score", type=int, default=12, help="the first step that is scored")
    parser.add_argument("--score-every", type=int, default=2, help="steps")
    parser.add_argument("--steps", type=int, default=40, help="at most")
    parser.add_argument("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    results, end = Results(options.results), time.monotonic() + 60 * options.minutes
    step_seconds = results.once(lambda: calibrate(options), mode="calibration")["step_seconds"]
    delay = median_for(step_seconds, EPISODES)
    for modes in (options.modes[:2], options.modes[2:]):
        for seed, mode in ((seed, mode) for seed in options.seeds for mode in modes):
            if time.monotonic() < end:
                keys = {"mode": mode, "seed": seed, "target": options.target}
                results.once(lambda seed=seed, mode=mode: race(options, seed, delay, *MODES[mode]), **keys)
    report(results, options, step_seconds)


if __name__ == "__main__":
    main()
