"""Laying out a metric's curves for drawing."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from skyrl_train.tracking.record import Record

WIDTH, HEIGHT, MAX_POINTS = 300, 120, 300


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


def chart(records: Sequence[Record], key: str) -> Chart | None:
    return lay_out(key, [record.series(key) for record in records])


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
