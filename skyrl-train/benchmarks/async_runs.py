"""What the benchmarks of asynchronous training share: a file of results, and runs that store no model."""

import contextlib
import gc
import json
import logging
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

from skyrl_train import load_config, train
from skyrl_train.compute import tune_allocator
from skyrl_train.methods.rl import Reinforcement
from skyrl_train.tracking.record import Record

QUICKSTART = f"@{Path(__file__).parents[1] / 'examples' / 'quickstart.toml'}"


class Enough(Exception):
    """Ends a run early."""


class Results:
    """A line for each finished run, so that a benchmark that is started again goes on where it was."""

    def __init__(self, path):
        self._path = Path(path)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self.lines = [*map(json.loads, self._path.read_text().splitlines())] if self._path.exists() else []

    def find(self, **keys):
        return [line for line in self.lines if keys.items() <= line.items()]

    def once(self, measure, **keys):
        if not self.find(**keys):
            self.lines.append(keys | measure())
            with self._path.open("a") as file:
                print(json.dumps(self.lines[-1]), file=file)
        return self.find(**keys)[0]


def run(*settings):
    """The metrics of each training step."""
    gc.collect()  # the last run's model
    tune_allocator()
    logging.getLogger("skyrl_train").setLevel(logging.ERROR)
    no_models = mock.patch.multiple(Reinforcement, save=lambda *_, **options: [], export=lambda *_: None)
    with tempfile.TemporaryDirectory() as folder, no_models:
        own = [f"trainer.output_dir={folder}/run", "trainer.eval_before_train=false", "trainer.ckpt_interval=0"]
        with contextlib.suppress(Enough):
            train(load_config([*settings, *own]))
        return [line for line in Record.read(Path(folder, "run")).read_metrics() if line["step"]]


def tiny_model(folder):
    """The tests' two-layer Llama, with random weights and a token for each letter."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny

    return tiny.save(folder)


def print_table(columns, rows):
    for row in (columns, ["---"] * len(columns), *rows):
        print("|", " | ".join(map(str, row)), "|")
