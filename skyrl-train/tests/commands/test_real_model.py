"""Released weights, from the hub."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from skyrl_train import load_config, train
from skyrl_train.entrypoints.api import dry_run
from skyrl_train.setup.context import open_context
from skyrl_train.setup.learners import build_plain
from skyrl_train.setup.plan import plan_episodes

pytestmark = pytest.mark.slow
PACKAGE = Path(__file__).parents[2]
QUICKSTART = PACKAGE / "examples" / "quickstart.toml"


def test_the_quickstart_learns_in_the_memory_that_a_dry_run_foresees(tmp_path, command):
    script = ["bash", PACKAGE.parent / "quickstart.sh", "trainer.output_dir=run"]
    done = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"^score .*: ([\d.]+)$", done.stdout, re.MULTILINE))
    assert before < 0.25 and after >= 0.85
    assert "run/report.html" in done.stdout and (tmp_path / "run" / "report.html").is_file()
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    foreseen = command("rl", "--dry-run", "@", QUICKSTART).stdout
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


def test_the_quickstart_learns_with_a_base_in_four_bits(tmp_path):
    keys = ["trainer.policy={model: {quantization: nf4, lora: {rank: 16}}, optimizer_config: {lr: 5e-4}}"]
    keys += ["data.val_data=generated:smallest_number:validation:50", "trainer.max_training_steps=16"]
    lines = train(load_config([f"@{QUICKSTART}", f"trainer.output_dir={tmp_path}", *keys])).metrics
    before, after = (line["eval/all/avg_score"] for line in (lines[0], lines[-1]))
    print(f"score: {before} to {after}")
    assert before < 0.25 and after > 0.4 and lines[-1]["policy/logprob_gap"] < 1e-4


def test_the_reward_rises_on_released_weights_of_another_family(tmp_path, write_rows):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' else '\\n' }}"
    (tmp_path / "chat.jinja").write_text(template + "{% endfor %}{{ 'assistant:' if add_generation_prompt }}")
    rows = write_rows([{"prompt": f"Tell me about the number {row}.", "row": row} for row in range(24)])
    keys = [f"data.train_data={rows}", f"environment.env_class={PACKAGE}/tests/envs.py:Letter"]
    keys += ["trainer.policy={model: {path: distilbert/distilgpt2}, optimizer_config: {lr: 2e-4}}"]
    keys += [f"trainer={{output_dir: {tmp_path / 'run'}, train_batch_size: 2, max_training_steps: 12, device: cpu}}"]
    keys += [f"generator.chat_template={tmp_path / 'chat.jinja'}", "generator.sampling_params.max_generate_length=6"]
    lines = train(load_config([*keys, "generator.n_samples_per_prompt=16"])).metrics
    rewards = [line["reward/avg_raw_reward"] for line in lines]
    print(f"reward: {rewards}")
    assert sum(rewards[-3:]) > 2 * sum(rewards[:3]) and max(line["policy/logprob_gap"] for line in lines) < 1e-4


@pytest.mark.parametrize("quantization", ["null", "nf4"])
def test_the_dry_run_foresees_the_weights_of_a_lora_run(quantization, capsys):
    model = f"{{path: HuggingFaceTB/SmolLM2-360M-Instruct, quantization: {quantization}, lora: {{rank: 16}}}}"
    config = load_config([f"@{QUICKSTART}", f"trainer.policy.model={model}", "trainer.dtype=bfloat16"])
    dry_run(plan_episodes("rl", config))
    foreseen = float(re.search(r"([\d.]+)  policy, with its gradients", capsys.readouterr().out)[1])
    weights = [*build_plain(open_context(config), "policy").model.parameters()]
    tensors = [*weights, *(each.grad for each in weights), *(getattr(each, "absmax", None) for each in weights)]
    held = sum(each.nbytes for each in tensors if each is not None) / 1e9
    print(f"{foreseen} GB foreseen, {held:.3f} held")
    assert foreseen == pytest.approx(held, rel=0.03)
