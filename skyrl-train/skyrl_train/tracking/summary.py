"""What the report and the monitor both show of a run."""

import collections
import re
from collections.abc import Sequence

from skyrl_train.tracking.record import Line, Record

_HEADLINES = (
    *("eval/all/avg_score", "reward/avg_raw_reward", "rollout/reply_length", "policy/logprob_gap"),
    *("eval/all/loss", "policy/loss", "dpo/accuracy", "policy/grad_norm"),
)
ENVIRONMENT_COLUMNS = (
    *("environment", "episodes", "mean reward", "turns each", "tool calls", "tool errors"),
    *("solved", "wrong answers", "context overflows", "cut", "timeouts", "errors"),
)


def metric_keys(records: Sequence[Record]) -> list[str]:
    return sorted({key for record in records for line in record.metrics for key in line} - {"step"})


def headlines(records: Sequence[Record]) -> list[str]:
    logged = metric_keys(records)
    return [key for key in _HEADLINES if key in logged][:4]


def environment_table(record: Record) -> list[list[str]]:
    """A row of `ENVIRONMENT_COLUMNS` for each environment, over all the training steps."""
    totals: dict[str, dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for line in record.metrics:
        for key, value in line.items():
            if (found := re.fullmatch(r"episodes/(.+)/(\w+)", key)) and isinstance(value, int | float):
                name, figure = found.groups()
                weight = line.get(f"episodes/{name}/scored", 0) if figure == "avg_reward" else 1
                totals[name][figure] += value * weight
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
    """Failures first, then by reward; among equals, the latest."""

    def rank(sample: Line) -> tuple[bool, float, int]:
        return sample.get("reward") is not None, sample.get("reward") or 0.0, -sample["step"]

    ranked = sorted(record.samples, key=rank)
    failed = [sample for sample in ranked if sample.get("reward") is None]
    shown = failed[: max(1, count // 3)]  # so that they do not crowd out the rest
    return (shown + ranked[len(failed) :])[:count]


def spread_samples(record: Record, steps: int) -> list[Line]:
    """The samples of so many steps, evenly from the first to the last."""
    known = sorted({sample["step"] for sample in record.samples})
    picked = {known[round(index * (len(known) - 1) / (steps - 1))] for index in range(steps)} if known else set()
    return [sample for sample in record.samples if sample["step"] in picked]
