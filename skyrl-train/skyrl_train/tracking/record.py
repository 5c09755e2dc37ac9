"""`metrics.jsonl` and `samples.jsonl`: writing them, and reading them back."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from skyrl_train import storage

METRICS_FILE, SAMPLES_FILE = "metrics.jsonl", "samples.jsonl"

type Line = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """The metrics and samples that a step, or a part of one, reports."""

    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[Line] = field(default_factory=list)

    def __or__(self, other: "Entry") -> "Entry":
        return Entry(self.metrics | other.metrics, self.samples + other.samples)


@dataclass
class Record:
    folder: Path
    metrics: list[Line]
    samples: list[Line]

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(folder, _read_lines(folder / METRICS_FILE), _read_lines(folder / SAMPLES_FILE))

    def series(self, key: str) -> list[tuple[int, float]]:
        return [(line["step"], line[key]) for line in self.metrics if isinstance(line.get(key), int | float)]

    def rewind(self, step: int) -> None:
        """Forgets the steps after this one, which a resumed run is about to repeat."""
        self.metrics = [line for line in self.metrics if line["step"] <= step]
        self.samples = [line for line in self.samples if line["step"] <= step]
        _write_lines(self.folder / METRICS_FILE, self.metrics)
        _write_lines(self.folder / SAMPLES_FILE, self.samples)

    def add(self, step: int, entry: Entry) -> None:
        """Logs an entry. A step has one line of metrics, so a second entry for it is merged into the first."""
        line = {"step": step, **{key: value if math.isfinite(value) else None for key, value in entry.metrics.items()}}
        if self.metrics and self.metrics[-1]["step"] == step:
            self.metrics[-1] |= line
            _write_lines(self.folder / METRICS_FILE, self.metrics)
        else:
            self.metrics.append(line)
            storage.append_line(self.folder / METRICS_FILE, json.dumps(line))
        for sample in entry.samples:
            self.samples.append({"step": step, **sample})
            storage.append_line(self.folder / SAMPLES_FILE, json.dumps(self.samples[-1]))


def _read_lines(path: Path) -> list[Line]:
    lines = []
    for text in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            line = json.loads(text)
        except ValueError:  # being written, or cut short by a kill
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
    return lines


def _write_lines(path: Path, lines: Iterable[Line]) -> None:
    storage.write_file(path, "".join(json.dumps(line) + "\n" for line in lines))
