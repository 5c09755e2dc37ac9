"""Times a GRPO step beside TRL's `GRPOTrainer`. docs/benchmarks.md has the method and the figures."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from sides import STEP_DONE
from workloads import DATA, WORKLOADS

# TRL's micro-batch. docs/benchmarks.md lists the other sizes that were tried.
TRL_SETTINGS = {
    name: [f"per_device_train_batch_size={4 if name in ('short', 'pictures') else 1}"] for name in WORKLOADS
}


def take_turns(workload: str, steps: int, seed: int, settings: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
    """Runs each side in its own process, with its settings. They take a step each in turn, while the others wait."""
    processes: dict[str, Any] = {}
    with contextlib.ExitStack() as held:
        log = held.enter_context(tempfile.TemporaryFile("w+"))

        def read_until(side: str, start: str) -> str:
            if (found := next((line for line in processes[side].stdout if line.startswith(start)), None)) is None:
                log.seek(0)
                sys.exit(f"{side} failed on {workload}:\n{log.read()[-3000:]}")
            return found

        options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        for side, own in settings.items():
            command = [
                sys.executable,
                Path(__file__).with_name("sides.py"),
                side.split()[0],  # more words tell two of a kind apart
                workload,
                str(steps),
                str(seed),
                *own,
            ]
            processes[side] = subprocess.Popen(command, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}, **options)
            held.callback(processes[side].kill)
            read_until(side, STEP_DONE)
        for side in [*settings] * (steps - 1):
            print(file=processes[side].stdin, flush=True)
            read_until(side, STEP_DONE)
        results = {}
        for side, process in processes.items():
            process.stdin.close()
            results[side] = json.loads(read_until(side, '{"steps"'))
            process.wait()
            print(f"{workload}, {side}, seed {seed}: {results[side]}", file=sys.stderr)
        return results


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
    parser.add_argument("--rounds", type=int, default=3, help="timed steps of each side, after one that warms up")
    parser.add_argument("--seeds", type=int, default=1, help="times that all of it is repeated, in new processes")
    parser.add_argument("--trl", nargs="+", default=[], metavar="KEY=JSON", help="settings for GRPOConfig")
    options = parser.parse_args()
    if not DATA.is_dir() and options.workloads != ["pictures"]:
        sys.exit(
            f"GSM8K's train.jsonl and test.jsonl are not in {DATA}; set SKYRL_TEST_DATA to the folder above gsm8k/"
        )

    for workload in options.workloads:
        runs: dict[str, list[dict[str, Any]]] = {"ours": [], "trl": []}
        for seed in range(options.seeds):
            settings = {"ours": [], "trl": TRL_SETTINGS[workload] + options.trl}
            for side, result in take_turns(workload, 1 + options.rounds, seed, settings).items():
                runs[side].append(result)
        ours, trl = summarise(runs["ours"]), summarise(runs["trl"])
        print(f"\n| {workload} | skyrl-train | TRL | ratio |\n|---|---|---|---|")
        for figure in ours:
            ratio = ours[figure] / trl[figure] if figure.endswith("a second") else trl[figure] / ours[figure]
            print(f"| {figure} | {ours[figure]:.1f} | {trl[figure]:.1f} | {ratio:.2f} |")
        pairs = (zip(a["steps"][1:], b["steps"][1:], strict=True) for a, b in zip(*runs.values(), strict=True))
        print("\nRatios by round:", *(f"{b['seconds'] / a['seconds']:.2f}" for each in pairs for a, b in each))
        print_parts(workload, runs["ours"])


if __name__ == "__main__":
    main()
