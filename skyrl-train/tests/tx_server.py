"""A real skyrl-tx on loopback, from that package's own environment."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

TX = Path(__file__).parents[2] / "skyrl-tx" / ".venv" / "bin" / "tx"


@contextlib.contextmanager
def serving(model, folder):
    """Gives the setting that points a run at it."""
    assert TX.exists(), "skyrl-tx is not installed; run bash test.sh"
    with (log := folder / "log").open("w") as file:
        process = subprocess.Popen(
            [TX, "serve", "--base-model", model, "--state-dir", folder, "--port", "0"], stderr=file
        )
    try:
        deadline = time.monotonic() + 300
        while not (found := re.search(r"at (http\S+)\n", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"trainer.tinker.base_url={found[1]}"
    finally:
        process.kill()
        process.wait()
