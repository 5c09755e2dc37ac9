"""`metrics.jsonl` and `samples.jsonl`: writing them, and reading them back."""

import io
import itertools
import json
import math
from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from skyrl_train import storage

METRICS_FILE, SAMPLES_FILE = "metrics.jsonl", "samples.jsonl"

type Line = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """The metrics, samples and episodes that a step, or a part of one, reports."""

    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[Line] = field(default_factory=list)
    episodes: list[Iterable[Line]] = field(default_factory=list)  # in batches, which may be worked out as they are read

    def __or__(self, other: "Entry") -> "Entry":
        return Entry(self.metrics | other.metrics, self.samples + other.samples, self.episodes + other.episodes)


class SampleRef(NamedTuple):
    """Enough of a sample to choose it by. Its text stays in the file."""

    step: int
    reward: float | None
    offset: int


class Record:
    """A run's two logs. It holds each metric as an array and no sample's text, and reads each line once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.last: Line = {}  # of the metrics
        self.samples: list[SampleRef] = []
        self._curves: dict[str, tuple[array[int], array[float]]] = {}  # steps and values, by key
        self._metrics_log, self._samples_log = _Log(folder / METRICS_FILE), _Log(folder / SAMPLES_FILE)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(folder).refresh()

    def refresh(self) -> Self:
        """Takes in the lines that were written since the last call."""
        if self._metrics_log.starts_over():
            self._curves, self.last = {}, {}
        for _, line in self._metrics_log.new_lines():
            self.take(line)
        if self._samples_log.starts_over():
            self.samples = []
        self.samples += [SampleRef(line["step"], line.get("reward"), at) for at, line in self._samples_log.new_lines()]
        return self

    def take(self, line: Line) -> None:
        """Adds a step's metrics to the curves, and writes nothing."""
        self.last = line
        for key, value in line.items():
            if key != "step" and isinstance(value, (int, float)) and math.isfinite(value):
                if key not in self._curves:
                    self._curves[key] = array("q"), array("d")
                steps, values = self._curves[key]
                steps.append(line["step"])
                values.append(value)

    @property
    def metric_keys(self) -> Collection[str]:
        return self._curves.keys()

    def series(self, key: str) -> list[tuple[int, float]]:
        return list(zip(*self._curves.get(key, ()), strict=True))

    def latest(self, key: str) -> float | None:
        return self._curves[key][1][-1] if key in self._curves else None

    def read_metrics(self) -> list[Line]:
        return [line for _, line in _Log(self._metrics_log.path).new_lines()]

    def read_samples(self, refs: Iterable[SampleRef]) -> list[Line]:
        """The samples, but for any that a resumed run has just taken back."""
        return [line for ref in refs if (line := self._samples_log.line_at(ref.offset))]

    def rewind(self, step: int) -> None:
        """Forgets the steps after this one, which a resumed run is about to repeat."""
        for log in (self._metrics_log, self._samples_log):
            log.cut_after(step)
        self.refresh()

    def add(self, step: int, entry: Entry) -> None:
        """Logs an entry. A step has one line of metrics, so a second entry for it is merged into the first."""
        line = {"step": step, **{key: value if math.isfinite(value) else None for key, value in entry.metrics.items()}}
        if self.last.get("step") == step:
            lines = [*self.read_metrics()[:-1], self.last | line]
            storage.write_file(self._metrics_log.path, "".join(json.dumps(each) + "\n" for each in lines))
        else:
            storage.append_line(self._metrics_log.path, json.dumps(line))
        for sample in entry.samples:
            storage.append_line(self._samples_log.path, json.dumps({"step": step, **sample}))
        self.refresh()


class _Log:
    """A file of JSON lines in the order of their steps, read on from where the last reading ended."""

    def __init__(self, path: Path) -> None:
        self.path, self._offset, self._last_read = path, 0, b""

    def starts_over(self) -> bool:
        """Goes back to the start if the last line that was read is no longer in its place, and says whether it did."""
        with self._open(self._offset - len(self._last_read)) as file:
            if file.read(len(self._last_read)) == self._last_read:
                return False
        self._offset, self._last_read = 0, b""
        return True

    def new_lines(self) -> Iterator[tuple[int, Line]]:
        """Each line with its offset. One without its end is being written, or was cut short by a kill."""
        with self._open(self._offset) as file:
            for text in itertools.takewhile(lambda text: text.endswith(b"\n"), file):
                self._offset, self._last_read = self._offset + len(text), text
                if line := _parsed(text):
                    yield self._offset - len(text), line

    def line_at(self, offset: int) -> Line | None:
        with self._open(offset) as file:
            return _parsed(file.readline())

    def cut_after(self, step: int) -> None:
        reader = _Log(self.path)
        later = next((offset for offset, line in reader.new_lines() if line["step"] > step), None)
        with storage.reporting(self.path), self.path.open("ab") as file:
            file.truncate(reader._offset if later is None else later)

    def _open(self, offset: int) -> BinaryIO:
        if not self.path.is_file():
            return io.BytesIO()
        file = self.path.open("rb")
        file.seek(offset)
        return file


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None
