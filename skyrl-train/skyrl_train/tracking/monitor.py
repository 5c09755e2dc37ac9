"""A run's folder in the terminal. Every string from the folder goes in as `Text`, so none is read as markup."""

from collections.abc import Sequence

from rich import box
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from skyrl_train.tracking import summary
from skyrl_train.tracking.notices import notices
from skyrl_train.tracking.record import Line, Record
from skyrl_train.tracking.summary import thin
from skyrl_train.tracking.text import printable

PLOT_WIDTH, PLOT_HEIGHT, SAMPLE_CHARACTERS = 32, 4, 240
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_LATEST = ("reward/", "policy/", "critic/", "dpo/", "rollout/", "timing/", "perf/", "eval/all/", "synthesize/")


def dashboard(record: Record, *, running: bool, samples: int) -> RenderableType:
    step = f"step {record.last['step']}" if record.last else "no step yet"
    parts: list[RenderableType] = [_text(f"{record.folder}: {step}, {'running' if running else 'not running'}", "bold")]
    parts += [_text(notice.text, "yellow") for notice in notices(record)]
    parts.append(Columns([_plot(key, points) for key in summary.headlines([record]) if (points := record.series(key))]))
    shown = [_text(f"{key} {record.latest(key):.4g}") for key in sorted(record.metric_keys) if key.startswith(_LATEST)]
    parts.append(Columns(shown, padding=(0, 3), column_first=True))
    if rows := summary.environment_table(record):
        table = Table("", *(Column(_text(row[0]), justify="right") for row in rows), box=box.SIMPLE)
        for index, column in enumerate(summary.ENVIRONMENT_COLUMNS[1:], 1):
            table.add_row(column, *(row[index] for row in rows))
        parts.append(table)
    if lowest := summary.lowest_samples(record, samples):
        parts += [_text("Lowest rewards", "bold"), *map(_sample, lowest)]
    return Group(*parts)


def _text(content: object, style: str = "") -> Text:
    return Text(printable(content), style)


def _plot(key: str, points: Sequence[tuple[int, float]]) -> Panel:
    values = [value for _, value in thin(points, PLOT_WIDTH)]
    low, high, most = min(values), max(values), PLOT_HEIGHT * 8 - 1
    heights = [1 + round((value - low) / (high - low) * most) if high > low else 1 for value in values]
    heights = [heights[column * len(heights) // PLOT_WIDTH] for column in range(PLOT_WIDTH)]
    rows = ["".join(_EIGHTHS[min(max(height - 8 * row, 0), 8)] for height in heights) for row in range(PLOT_HEIGHT)]
    return Panel(Text("\n".join(rows[::-1]), "cyan"), title=_text(key), subtitle=_text(f"{low:.3g} to {high:.3g}"))


def _sample(sample: Line) -> Panel:
    body = Text()
    messages = [(message["role"], message["content"]) for message in sample["messages"][-4:]]
    for role, content in messages + ([("failure", sample["failure"])] if sample["failure"] else []):
        short = content if len(content) <= SAMPLE_CHARACTERS else "…" + content[-SAMPLE_CHARACTERS:]
        body += _text(f"{role}: ", "dim") + _text(f"{short}\n", "not dim")
    body.rstrip()
    reward = "not scored" if sample["reward"] is None else f"reward {sample['reward']:.3g}"
    return Panel(body, title=_text(f"step {sample['step']} · {sample['env']} · {reward}"), title_align="left")
