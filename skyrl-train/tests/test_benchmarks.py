"""The benchmarks that put stand-ins into a run break when the run's calls change."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_the_asynchronous_benchmarks_run_to_their_end():
    command = [sys.executable, BENCHMARKS / "async_overhead.py", "memory", "--steps", "10"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "\n| 10 |" in done.stdout and " raised and " in done.stdout
