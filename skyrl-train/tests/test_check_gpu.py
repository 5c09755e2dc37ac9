"""`check-gpu.sh --pretend` fails when a fault that only a GPU would show is planted in a copy of the source."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# The file, what is replaced and by what, the check that must fail, and what the failure says.
PLANTS = {
    "a CPU tensor in the loss": (
        "models/head.py",
        "part = loss(leaves[0], ",
        "part = loss(leaves[0] * torch.ones(len(leaves[0])), ",
        "rl, full",
        "same device",
    ),
    "an operator of the CPU": (
        "models/tree_attention.py",
        'if device.type == "cpu":\n',
        "if True:\n",
        "rl, full",
        "'CUDA' backend",
    ),
    "kernels from the hub": (
        "models/loading.py",
        "use_kernels=False",
        "use_kernels=True",
        "no kernels",
        "kernels-community",
    ),
}


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_fault_fails_its_check_and_the_table_is_still_printed(tmp_path, plant):
    for folder in ("scripts", "skyrl-gym/skyrl_gym", "skyrl-train/skyrl_train", "skyrl-train/tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("stored"))
    name, old, new, check, said = PLANTS[plant]
    source = (path := tmp_path / "skyrl-train/skyrl_train" / name).read_text()
    assert source.count(old) == 1
    path.write_text(source.replace(old, new))
    words = ["bash", tmp_path / "scripts/check-gpu.sh", "--pretend", "--only", check]
    done = subprocess.run(words, env={**os.environ, "PYTHON": sys.executable}, capture_output=True, text=True)
    assert done.returncode == 1 and said in done.stdout, done.stdout + done.stderr
    assert "| the GPU | ok |" in done.stdout and "| FAILED |" in done.stdout.splitlines()[-1]
