"""`report.html`: one page with no script and no outside resource."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from skyrl_train import storage
from skyrl_train.tracking import summary
from skyrl_train.tracking.notices import notices
from skyrl_train.tracking.record import Record
from skyrl_train.tracking.summary import pace_charts
from skyrl_train.tracking.text import printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("skyrl_train.tracking", "."),
    autoescape=True,
    finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(records: Sequence[Record], path: Path) -> None:
    """Writes the HTML report of one run or several. Several runs share each chart."""

    def charts(keys: Sequence[str]) -> list[summary.Chart]:
        return [chart for key in keys if (chart := summary.chart(records, key))]

    def config(record: Record) -> str:
        file = record.folder / "config.toml"
        return file.read_text("utf-8", "replace") if file.is_file() else ""

    sections = itertools.groupby(summary.metric_keys(records), key=lambda key: key.partition("/")[0])
    page = _TEMPLATES.get_template("report.html.jinja").render(
        runs=[
            {
                "name": str(record.folder) if len(records) > 1 else record.folder.resolve().name,
                "notices": notices(record),
                "environments": summary.environment_table(record),
                "pace": pace_charts(record),
                "lowest": summary.lowest_samples(record, 10),
                "spread": summary.spread_samples(record, 12),
                "config": config(record),
            }
            for record in records
        ],
        headlines=charts(summary.headlines(records)),
        sections={name: charts(list(keys)) for name, keys in sections},
        columns=summary.ENVIRONMENT_COLUMNS,
        width=summary.WIDTH,
        height=summary.HEIGHT,
    )
    storage.write_file(path, page)
