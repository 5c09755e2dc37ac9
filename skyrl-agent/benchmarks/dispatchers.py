"""How busy each dispatcher keeps generation, on episodes whose three stages sleep for log-normal times.

    python benchmarks/dispatchers.py [--median 1] [--sigma 0.5] [--seeds 3]

The episodes go through the real runner, with runtimes, threads and transcripts. Only the work is a sleep.
"""

import argparse
import asyncio
import itertools
import random
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from scripted import Scripted, tokenizer

from skyrl_agent import Assignment, AutoAgentRunner, Task

EPISODES, GENERATING, RUNTIMES = 128, 8, 24
DISPATCHERS = {
    "workers": {"name": "batch", "workers": GENERATING},
    "pipeline": {"name": "pipeline", "run": GENERATING, "runtimes": RUNTIMES},
}


@dataclass
class Gauge:
    changes: list[tuple[float, int]] = field(default_factory=list)

    def add(self, change: int) -> None:
        self.changes.append((time.monotonic(), change))

    @property
    def peak(self) -> int:
        return max(itertools.accumulate(change for _, change in self.changes))

    @property
    def seconds(self) -> float:
        return sum(-moment * change for moment, change in self.changes)

    @property
    def span(self) -> float:
        return self.changes[-1][0] - self.changes[0][0]


generating, live = Gauge(), Gauge()


class Sleeps(Task):
    """Grading counts as a live runtime too."""

    async def set_up(self, runtime, row):
        await self._hold(runtime, row.extras["set_up"])
        return Assignment(row.prompt)

    async def grade(self, runtime, row, submission):
        await self._hold(runtime, row.extras["grade"])
        return 1.0

    async def _hold(self, runtime, seconds):
        live.add(1)
        runtime.on_close(lambda: live.add(-1))
        await asyncio.sleep(seconds)


async def generate(prompt: str) -> str:
    generating.add(1)
    await asyncio.sleep(float(prompt.split("Sleep ")[1].split()[0]))
    generating.add(-1)
    return "Done."


async def measure(dispatcher: dict, rows: list[dict]) -> dict[str, float]:
    runner = AutoAgentRunner.from_task(
        {"task": "__main__:Sleeps", "dispatcher": dispatcher}, Scripted(generate), tokenizer()
    )
    await runner.run([{"prompt": "Sleep 0 s", "set_up": 0, "grade": 0}])  # compiles the chat template
    generating.changes, live.changes, started = [], [], time.monotonic()
    trajectories = await runner.run(rows)
    wall = time.monotonic() - started
    assert [each.reward for each in trajectories] == [1.0] * len(rows)
    assert generating.peak <= GENERATING and live.peak <= RUNTIMES
    work = generating.seconds / GENERATING
    return {"seconds": wall, "busy": work / generating.span, "busy_of_wall": work / wall, "peak_runtimes": live.peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("--median", 1.0), ("--sigma", 0.5), ("--seeds", 3)):
        parser.add_argument(name, type=type(default), default=default)
    options, lines = parser.parse_args(), []
    print("busy: from the first request to the last reply; busy_of_wall: with the first set-up and the last grading")
    for seed in range(options.seeds):
        draw = random.Random(seed)
        times = [[options.median * draw.lognormvariate(0, options.sigma) for _ in range(3)] for _ in range(EPISODES)]
        rows = [{"prompt": f"Sleep {run} s", "set_up": set_up, "grade": grade} for set_up, run, grade in times]
        found = {name: asyncio.run(measure(settings, rows)) for name, settings in DISPATCHERS.items()}
        for name, figures in found.items():
            print(
                f"seed {seed} {name:9}", *(f"{key} {value:.3g}" for key, value in figures.items()), sep="  ", flush=True
            )
        lines.append({**found["pipeline"], "speed_up": found["workers"]["seconds"] / found["pipeline"]["seconds"]})
    for key in ("speed_up", "busy", "busy_of_wall"):
        values = [line[key] for line in lines]
        print(f"pipeline {key}: mean {fmean(values):.3g}, from {min(values):.3g} to {max(values):.3g}")


if __name__ == "__main__":
    main()
