"""The page that shows runs: as `skyrl-train view` serves it, and as `report.html`, which holds its data itself."""

import base64
import functools
import hashlib
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from skyrl_train import storage
from skyrl_train.tracking import summary
from skyrl_train.tracking.episodes import Episode, text_of
from skyrl_train.tracking.notices import Notice, changes, notices
from skyrl_train.tracking.record import Record
from skyrl_train.tracking.runs import Run, from_samples
from skyrl_train.tracking.search import Search, find, preview, with_parts

REPORT_POINTS = 500  # of each curve
EXAMPLES = 3  # episodes under a notice
_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("elements.js", "curves.js", "episode.js", "search.js", "page.js")


def write_report(records: Sequence[Record], path: Path) -> None:
    """Writes the HTML report of one run or several. Several runs share each chart."""
    data = overview([*map(Run, records)])
    keys = summary.metric_keys(records) + [*summary.IDLE_SHARES]
    data["curves"] = summary.curves(records, keys, REPORT_POINTS)
    for run, record in zip(data["runs"], records, strict=True):
        run["lowest"] = _with_previews(from_samples(summary.lowest_samples(record, 10)))
        run["samples"] = _with_previews(from_samples(summary.spread_samples(record, 12)))
    storage.write_file(path, page(data))


def overview(runs: Sequence[Run]) -> dict[str, Any]:
    """All that the page shows of the runs, but for their curves' points and their episodes."""
    names = [run.folder.resolve().name for run in runs]
    names = names if len(set(names)) == len(runs) else [str(run.folder) for run in runs]
    return {
        "runs": [_describe(run, name) for run, name in zip(runs, names, strict=True)],
        "charts": summary.charts([run.record for run in runs]),
        "differences": _differences(runs),
        "columns": summary.ENVIRONMENT_COLUMNS,
    }


def page(data: dict[str, Any] | None = None) -> str:
    """The page, with its data; or without, to ask its server. Its policy lets nothing else run or load."""
    script, style, sources = _code()
    policy = f"default-src 'none'; {sources}; img-src data:; base-uri 'none'; form-action 'none'"
    policy += "; require-trusted-types-for 'script'"  # so no string can be parsed as markup
    policy += "; connect-src 'self'" if data is None else ""
    held = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f'<title>SkyRL</title>\n<link rel="icon" href="data:,">\n<style>{style}</style>\n'
        "<body>\n<noscript>This page is drawn by a script, and scripts are off.</noscript>\n"
        f'<script type="application/json" id="data">{held}</script>\n<script>{script}</script>\n</html>\n'
    )


@functools.cache
def _code() -> tuple[str, str, str]:
    """The script, the style sheet, and the policy that names them. A run needs no chart library; its page says so."""
    scripts, styles = [_PAGE / name for name in _SCRIPTS], [_PAGE / "page.css"]
    if (library := importlib.util.find_spec("uplot")) and library.origin:  # importing it would import IPython
        static = Path(library.origin).with_name("static")
        scripts, styles = [*static.glob("uPlot.iife.js"), *scripts], [*static.glob("uPlot.min.css"), *styles]
    script, style = ("\n".join(path.read_text("utf-8") for path in paths) for paths in (scripts, styles))
    digests = [base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (script, style)]
    return script, style, "script-src 'sha256-{}'; style-src 'sha256-{}'".format(*digests)


def _describe(run: Run, name: str) -> dict[str, Any]:
    record = run.record
    found = [_with_examples(run, notice) for notice in notices(record)]
    if run.damaged:
        found.append({"text": f"some episodes cannot be read: {', '.join(sorted(run.damaged)[:5])} is damaged"})
    return {
        "name": name,
        "step": record.last.get("step"),
        "sampled": summary.last_sampled_step(record),
        "notices": found,
        "marks": changes(record),
        "environments": summary.environment_table(record),
        "config": run.config(),
    }


def _with_examples(run: Run, notice: Notice) -> dict[str, Any]:
    examples = find(run, Search(**notice.search), EXAMPLES)["episodes"] if notice.search else []
    return {"text": notice.text, "search": notice.search, "examples": examples}


def _with_previews(episodes: Sequence[Episode]) -> list[Episode]:
    return [with_parts(episode) | preview(episode) for episode in episodes]


def _differences(runs: Sequence[Run]) -> list[list[str]]:
    """A row for each key that is not the same in all the runs: the key, and its value in each."""
    settings = [run.settings() for run in runs] if len(runs) > 1 else []
    keys = sorted({key for each in settings for key in each} - {"trainer.output_dir"})
    rows = [[key, *(text_of(each.get(key, "unset")) for each in settings)] for key in keys]
    return [row for row in rows if len(set(row[1:])) > 1]
