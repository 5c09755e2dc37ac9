"""SmolLM2-135M-Instruct, from the hub."""

import json
import re
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
PACKAGE = Path(__file__).parents[2]


def test_the_quickstart_learns_in_the_memory_that_a_dry_run_foresees(tmp_path, command):
    script = ["bash", PACKAGE.parent / "quickstart.sh", "trainer.output_dir=run"]
    done = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"^score .*: ([\d.]+)$", done.stdout, re.MULTILINE))
    assert before < 0.25 and after >= 0.85
    assert "run/report.html" in done.stdout and (tmp_path / "run" / "report.html").is_file()
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    foreseen = command("rl", "--dry-run", "@", PACKAGE / "examples" / "quickstart.toml").stdout
    assert float(re.search(r"([\d.]+)  at the peak", foreseen)[1]) == pytest.approx(last["perf/peak_memory_gb"], 0.25)


def test_grpo_runs_on_the_gsm8k_file_as_it_is(command, shared_data, tmp_path):
    done = command(
        *("rl", "@", PACKAGE / "examples" / "gsm8k.toml", f"data.train_data={shared_data}/gsm8k/train.jsonl"),
        *("data.val_data=[]", "trainer.max_training_steps=1", "trainer.train_batch_size=2"),
        *("generator.sampling_params.max_generate_length=32", f"trainer.output_dir={tmp_path}"),
        "trainer.policy.model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
        "trainer.dtype=float32",
    )
    assert done.returncode == 0, done.stderr
    metrics = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert metrics["episodes/gsm8k/scored"] == 16 and metrics["policy/logprob_gap"] < 1e-4
