"""Prepares what the page and the monitor show of a run: its summary and its curves."""

import collections
import re
from collections.abc import Sequence
from statistics import fmean

from skyrl_train.tracking.record import Line, Record, SampleRef

_HEADLINES = (
    *("eval/all/avg_score", "opd/reverse_kl", "reward/avg_raw_reward", "rollout/reply_length", "policy/logprob_gap"),
    *("eval/all/loss", "policy/loss", "dpo/accuracy", "policy/grad_norm"),
)
OWN_REWARD_METRICS = ("avg_raw_reward", "avg_shaped_reward", "uniform_groups")  # any other under reward/ is a part
ENVIRONMENT_COLUMNS = (
    *("environment", "episodes", "mean reward", "turns each", "tool calls", "tool errors"),
    *("solved", "wrong answers", "context overflows", "cut", "timeouts", "errors"),
)

IDLE_SHARES = {"learner idle": "timing/learner_idle", "engines idle": "timing/engine_idle"}  # drawn as shares of a step

_PACE = {
    "Idle share of a step": {"learner": "learner idle", "engines": "engines idle"},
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


def last_sampled_step(record: Record) -> int | None:
    """The last step that has episodes. An agent's evaluation keeps no samples, and has one step."""
    return record.samples[-1].step if record.samples else 0 if record.latest("eval/all/failed") is not None else None


def charts(records: Sequence[Record]) -> dict[str, list[Line]]:
    """The page's charts by section. A chart has a title, the key of each line by its name, and any interval's keys."""
    logged = set(metric_keys(records))

    def single(key: str) -> Line:
        bounds = [f"{key}_low", f"{key}_high"]
        return {"title": key, "lines": {"": key}, "interval": bounds if logged.issuperset(bounds) else None}

    sections = {"headlines": [*map(single, headlines(records))], "pace": []}
    if parts := [key for key in sorted(logged) if key.startswith("reward/") and key[7:] not in OWN_REWARD_METRICS]:
        lines = {key[7:]: key for key in parts}
        sections["headlines"].insert(2, {"title": "Parts of the reward", "lines": lines, "interval": None})
    if "timing/engine_idle" in logged:
        shown = {title: lines for title, lines in _PACE.items() if (logged | IDLE_SHARES.keys()) & {*lines.values()}}
        sections["pace"] = [{"title": title, "lines": lines, "interval": None} for title, lines in shown.items()]
    own = [key for key in sorted(logged) if not (key.endswith(("_low", "_high")) and key.rpartition("_")[0] in logged)]
    return sections | {"all": [*map(single, own)]}


def curves(records: Sequence[Record], keys: Sequence[str], most: int) -> dict[str, list[tuple[list[int], list[float]]]]:
    """For each key and run, the steps and the values, of at most so many points."""

    def curve(record: Record, key: str) -> tuple[list[int], list[float]]:
        points = _shares(record, IDLE_SHARES[key]) if key in IDLE_SHARES else record.series(key)
        drawn = thin(points, most) if len(points) > most else points
        return [round(step) for step, _ in drawn], [float(f"{value:.6g}") for _, value in drawn]

    return {key: [curve(record, key) for record in records] for key in keys}


def thin(points: Sequence[tuple[int, float]], most: int) -> list[tuple[float, float]]:
    """Averages neighbours until there are at most so many points."""
    count = min(most, len(points))
    parts = (points[index * len(points) // count : (index + 1) * len(points) // count] for index in range(count))
    return [(fmean(step for step, _ in part), fmean(value for _, value in part)) for part in parts]


def _shares(record: Record, key: str) -> list[tuple[int, float]]:
    steps = dict(record.series("timing/step"))
    return [(step, min(seconds / steps[step], 1)) for step, seconds in record.series(key) if steps.get(step)]
