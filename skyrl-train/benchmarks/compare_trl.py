"""Times a GRPO step beside TRL's `GRPOTrainer`. docs/benchmarks.md has the method and the figures."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from workloads import DATA, WORKLOADS

# TRL's micro-batch. On short, the fastest of 2, 4 and 8. On the others, no other size was tried.
TRL_SETTINGS = {
    name: [f"per_device_train_batch_size={4 if name in ('short', 'pictures') else 1}"] for name in WORKLOADS
}


def run(side: str, workload: str, steps: int, seed: int, settings: list[str]) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name("sides.py")), side, workload, str(steps), str(seed)]
    done = subprocess.run(
        [*command, *settings], capture_output=True, text=True, env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}
    )
    if done.returncode:
        sys.exit(f"{side} failed on {workload}:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    print(f"{workload}, {side}, seed {seed}: {result}", file=sys.stderr)
    return result


def summarise(runs: list[dict[str, Any]]) -> dict[str, float]:
    steps = [step for each in runs for step in each["steps"][1:]]  # the first warms up
    return {
        "seconds a step": fmean(step["seconds"] for step in steps),
        "of them sampling": fmean(step["sampling"] for step in steps),
        "tokens sampled a step": fmean(step["tokens"] for step in steps),
        "tokens sampled a second": sum(step["tokens"] for step in steps) / sum(step["sampling"] for step in steps),
        "peak memory, GB": max(each["peak_gb"] for each in runs),
    }


def print_parts(workload: str, runs: list[dict[str, Any]]) -> None:
    steps = [step for each in runs for step in each["steps"][1:]]
    seconds, limit, rate = (fmean(step[key] for step in steps) for key in ("seconds", "limit", "gflops"))
    print(f"\n| {workload} | seconds | share |\n|---|---|---|")
    for name in steps[0]["parts"]:
        part = fmean(step["parts"][name] for step in steps)
        print(f"| {name} | {part:.1f} | {part / seconds:.0%} |")
    print(f"| the arithmetic limit, at {rate:.0f} GFLOP/s | {limit:.1f} | {limit / seconds:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=2, help="times that the two sides alternate")
    parser.add_argument("--steps", type=int, default=1, help="timed steps a round, after one that warms up")
    parser.add_argument("--trl", nargs="+", default=[], metavar="KEY=JSON", help="settings for GRPOConfig")
    options = parser.parse_args()
    if not DATA.is_dir() and options.workloads != ["pictures"]:
        sys.exit(
            f"GSM8K's train.jsonl and test.jsonl are not in {DATA}; set SKYRL_TEST_DATA to the folder above gsm8k/"
        )

    for workload in options.workloads:
        runs: dict[str, list[dict[str, Any]]] = {"ours": [], "trl": []}
        for seed in range(options.rounds):
            for side, settings in (("ours", []), ("trl", TRL_SETTINGS[workload] + options.trl)):
                runs[side].append(run(side, workload, options.steps + 1, seed, settings))
        ours, trl = summarise(runs["ours"]), summarise(runs["trl"])
        print(f"\n| {workload} | skyrl-train | TRL | ratio |\n|---|---|---|---|")
        for figure in ours:
            ratio = ours[figure] / trl[figure] if figure.endswith("a second") else trl[figure] / ours[figure]
            print(f"| {figure} | {ours[figure]:.1f} | {trl[figure]:.1f} | {ratio:.2f} |")
        print_parts(workload, runs["ours"])


if __name__ == "__main__":
    main()
