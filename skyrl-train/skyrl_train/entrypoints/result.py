"""What a command returns."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RunResult:
    folder: Path
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl

    @property
    def step(self) -> int:
        """The last step that was logged."""
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def model_path(self) -> str | None:
        """The folder of the exported model, for `from_pretrained` or `model=`. None if the command trains nothing."""
        return str(self.folder / "export") if (self.folder / "export").is_dir() else None

    def _repr_html_(self) -> str | None:
        """Shows the run's report in a notebook, in a frame that keeps it apart from the notebook's own page."""
        if not (report := self.folder / "report.html").is_file():
            return None
        page = html.escape(report.read_text("utf-8"))
        return (
            f'<iframe sandbox="allow-scripts" style="width: 100%; height: 640px; border: 0" srcdoc="{page}"></iframe>'
        )
