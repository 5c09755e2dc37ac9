"""Prepares what the report and the monitor both show of a run: its summary and its curves."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from skyrl_train.tracking.notices import changes
from skyrl_train.tracking.record import Line, Record, SampleRef

_HEADLINES = (
    *("eval/all/avg_score", "reward/avg_raw_reward", "rollout/reply_length", "policy/logprob_gap"),
    *("eval/all/loss", "policy/loss", "dpo/accuracy", "policy/grad_norm"),
)
ENVIRONMENT_COLUMNS = (
    *("environment", "episodes", "mean reward", "turns each", "tool calls", "tool errors"),
    *("solved", "wrong answers", "context overflows", "cut", "timeouts", "errors"),
)

WIDTH, HEIGHT, MAX_POINTS = 300, 120, 300

_CONTROLLER = {
    "Staleness": {
        "score": "staleness/score",
        "smoothed": "control/smoothed_staleness",
        "target": "control/target",
        "ceiling": "control/ceiling",
    },
    "Versions": {
        "batches ahead": "control/batches_ahead",
        "mean gap": "staleness/version_gap",
        "largest": "staleness/max_version_gap",
    },
}


def metric_keys(records: Sequence[Record]) -> list[str]:
    return sorted({key for record in records for key in record.metric_keys})


def headlines(records: Sequence[Record]) -> list[str]:
    logged = metric_keys(records)
    return [key for key in _HEADLINES if key in logged][:4]


def environment_table(record: Record) -> list[list[str]]:
    """A row of `ENVIRONMENT_COLUMNS` for each environment, over all the training steps."""
    totals: dict[str, dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for key in record.metric_keys:
        if found := re.fullmatch(r"episodes/(.+)/(\w+)", key):
            name, figure = found.groups()
            scored = dict(record.series(f"episodes/{name}/scored")) if figure == "avg_reward" else None
            for step, value in record.series(key):
                totals[name][figure] += value * (1 if scored is None else scored.get(step, 0))
    return [
        [
            name,
            f"{total['count']:.0f}",
            f"{total['avg_reward'] / total['scored']:.3f}" if total["scored"] else "none",
            f"{total['turns'] / max(total['count'], 1):.1f}",
            *(f"{total[column.replace(' ', '_')]:.0f}" for column in ENVIRONMENT_COLUMNS[4:]),
        ]
        for name, total in sorted(totals.items())
    ]


def lowest_samples(record: Record, count: int) -> list[Line]:
    """The worst samples: failures first, then by reward; among equals, the latest."""

    def rank(sample: SampleRef) -> tuple[bool, float, int]:
        return sample.reward is not None, sample.reward or 0.0, -sample.step

    ranked = sorted(record.samples, key=rank)
    failed = [sample for sample in ranked if sample.reward is None]
    shown = failed[: max(1, count // 3)]  # so that they do not crowd out the rest
    return record.read_samples((shown + ranked[len(failed) :])[:count])


def spread_samples(record: Record, steps: int) -> list[Line]:
    """The samples of so many steps, evenly from the first to the last."""
    known = sorted({sample.step for sample in record.samples})
    picked = {known[round(index * (len(known) - 1) / (steps - 1))] for index in range(steps)} if known else set()
    return record.read_samples(sample for sample in record.samples if sample.step in picked)


@dataclass(frozen=True)
class Chart:
    key: str
    low: float
    high: float
    first_step: int
    last_step: int
    lines: list[list[tuple[float, float]]]  # for each run; y grows downward, as in SVG
    latest: list[float | None]
    names: Sequence[str]  # of the lines, where they are not runs
    marks: Sequence[tuple[float, str]] = ()  # where along x a resumed run changed, and how


def chart(records: Sequence[Record], key: str) -> Chart | None:
    if (drawn := lay_out(key, [record.series(key) for record in records])) is None:
        return None
    first, last = drawn.first_step, drawn.last_step
    inside = [(step, what) for record in records for step, what in changes(record) if first < step <= last]
    return replace(
        drawn, marks=[(round((step - 0.5 - first) / (last - first) * WIDTH, 1), what) for step, what in inside]
    )


def lay_out(key: str, series: Sequence[Sequence[tuple[int, float]]], names: Sequence[str] = ()) -> Chart | None:
    drawn = [thin(points, MAX_POINTS) for points in series]
    if not any(drawn):
        return None
    steps, values = [step for each in series for step, _ in each], [value for each in drawn for _, value in each]
    low, high, first, last = min(values), max(values), min(steps), max(steps)

    def place(step: float, value: float) -> tuple[float, float]:
        x = (step - first) / (last - first) if last > first else 0.5
        y = (high - value) / (high - low) if high > low else 0.5
        return round(x * WIDTH, 1), round(y * HEIGHT, 1)

    lines = [[place(*point) for point in points] for points in drawn]
    return Chart(key, low, high, first, last, lines, [points[-1][1] if points else None for points in series], names)


def thin(points: Sequence[tuple[int, float]], most: int) -> list[tuple[float, float]]:
    """Averages neighbours until there are at most so many points."""
    count = min(most, len(points))
    parts = (points[index * len(points) // count : (index + 1) * len(points) // count] for index in range(count))
    return [(fmean(step for step, _ in part), fmean(value for _, value in part)) for part in parts]


def pace_charts(record: Record) -> list[Chart]:
    """The charts of idle time and staleness. There are none for a run that samples nothing."""
    if not record.series("timing/engine_idle"):
        return []
    idle = [_shares(record, f"timing/{part}_idle") for part in ("learner", "engine")]
    charts = [lay_out("Idle share of a step", idle, ("learner", "engines"))]
    for title, keys in _CONTROLLER.items():
        charts.append(lay_out(title, [*map(record.series, keys.values())], [*keys]))
    return [chart for chart in charts if chart]


def _shares(record: Record, key: str) -> list[tuple[int, float]]:
    steps = dict(record.series("timing/step"))
    return [(step, min(seconds / steps[step], 1)) for step, seconds in record.series(key) if steps.get(step)]
