"""The charts of how a run spends its time, and of what its controller does about that."""

from skyrl_train.tracking.curves import Chart, lay_out
from skyrl_train.tracking.record import Record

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


def pace_charts(record: Record) -> list[Chart]:
    """None for a run that samples nothing."""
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
