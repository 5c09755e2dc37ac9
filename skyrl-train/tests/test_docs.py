"""The docs' examples run, and their tables are the code's."""

import importlib
import itertools
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from skyrl_train import load_config, train
from skyrl_train.config.effects import check_effects, refuse_foreign_overrides
from skyrl_train.config.layers import load_with_overrides

PACKAGE = Path(__file__).parents[1]
ROOT, DOCS = PACKAGE.parent, PACKAGE.parent / "docs"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("*/README.md"), *DOCS.glob("*.md"), *ROOT.glob("learnings/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    return [words[1:] for words in lines if words[:1] == ["skyrl-train"]]


def test_the_config_reference_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "scripts" / "config_reference.py"], text=True)
    assert written == (DOCS / "config.md").read_text()


def test_the_public_surface_is_the_one_listed():
    listed = re.findall(r"^\| `(skyrl_train[\w.]*)` \| (.*) \|$", (DOCS / "architecture.md").read_text(), re.MULTILINE)
    for name, names in listed:
        module = importlib.import_module(name)
        assert sorted(re.findall(r"\w+", names)) == sorted(module.__all__)
        assert all(getattr(module, public) for public in module.__all__)
    assert len(listed) == 6


def test_every_link_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_command_has_a_valid_config(monkeypatch):
    monkeypatch.chdir(PACKAGE)
    found = [words for page in PAGES for block in blocks(page, "bash") for words in commands(block)]
    configured = [words for words in found if words[0] not in ("monitor", "export")]
    for command, *arguments in configured:
        command = "rl" if command in ("preflight", "inference", "trainer", "orchestrator") else command
        arguments = [*itertools.takewhile(lambda word: word not in ("--host", "--port"), arguments)]
        config, overridden = load_with_overrides(arguments)
        refuse_foreign_overrides(command, overridden)
        check_effects(config, command)
    assert len(configured) > 10


def test_the_plug_in_and_the_generator_train(configure, tmp_path):
    (tmp_path / "mine.py").write_text(blocks(DOCS / "algorithms.md", "python")[0])
    (tmp_path / "generator.py").write_text(blocks(DOCS / "public-skyrl.md", "python")[1])
    own = "trainer.algorithm={advantage_estimator: above_average, policy_loss_type: imitate, params: {bonus: 2.0}}"
    files = [f"trainer.plugins={tmp_path / 'mine.py'}", f"generator.generator_class={tmp_path / 'generator.py'}:Terse"]
    lines = train(configure(own, *files, "trainer.max_training_steps=20")).metrics
    assert lines[1]["rollout/reply_length"] > 3 and lines[-1]["rollout/reply_length"] < 1.5


def test_the_calculator_example_plays(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(PACKAGE)
    small = [f"trainer.policy.model.path={tiny_model()}", "trainer.max_training_steps=1", "data.val_data=[]"]
    [line] = train(load_config(["@examples/calculator/rl.toml", *small, f"trainer.output_dir={tmp_path}"])).metrics
    assert line["episodes/CalculatorEnv/scored"] == 72


def test_a_dry_run_prints_a_config_and_writes_nothing(command, arguments, configure, tmp_path):
    done = command("rl", "--dry-run", *arguments, "trainer.algorithm.preset=ppo")
    (tmp_path / "printed.toml").write_text(done.stdout)
    assert load_config([f"@{tmp_path / 'printed.toml'}"]) == configure("trainer.algorithm.preset=ppo")
    assert re.search(r"critic.*\n(.*\n)+# +[\d.]+  at the peak", done.stdout) and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_four_commands_in_a_row(command, tmp_path):
    (tmp_path / "examples").symlink_to(PACKAGE / "examples")
    chain = commands(blocks(DOCS / "evaluation.md", "bash")[-1])
    assert [words[0] for words in chain] == ["synthesize", "sft", "rl", "eval"]
    for words in chain:
        done = command(*words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in (tmp_path / "outputs/eval/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [2, 4]
    assert lines[-1]["eval/all/avg_score"] > 0.2  # the model that the chain began with scores 0
