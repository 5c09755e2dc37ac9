"""A pytest plug-in that puts the network guard on the tests, and on the Python programs that they start.

A refused attempt also fails its test, since libraries that call home hide the error.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import network_guard
import pytest


def pytest_configure(config: pytest.Config) -> None:
    folder = tempfile.TemporaryDirectory(prefix="network-guard-")
    config.add_cleanup(folder.cleanup)
    os.environ[network_guard.LOG_VARIABLE] = os.path.join(folder.name, "attempts")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
    network_guard.install()


@pytest.fixture(autouse=True)
def stays_on_this_machine() -> Iterator[None]:
    log = Path(os.environ[network_guard.LOG_VARIABLE])
    yield
    if log.exists():
        attempts = sorted(set(log.read_text().splitlines()))
        log.unlink()
        pytest.fail("the test tried to reach " + "; ".join(attempts), pytrace=False)
