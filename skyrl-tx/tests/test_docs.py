"""The docs' commands and code run, and their tables are the code's."""

import json
import re
from pathlib import Path

import doc_blocks
import numpy as np
import pytest
import tiny
import torch
import transformers
import tx.loaders
import typer.main
from doc_blocks import code
from models.test_models import logits_of
from tx.error import TxError
from tx.models.loading import load_model
from tx.run.cli import app
from tx.settings import ComputeSettings, Settings
from tx.training.losses import LOSSES
from typer.testing import CliRunner

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "tx.md").read_text()


def first_column(text, heading):
    section = text.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return {
        name for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for name in re.findall("`(.*?)`", cell)
    }


def test_the_tables_are_the_codes():
    assert first_column(MANUAL, "Settings") == {f"--{name.replace('_', '-')}" for name in Settings.model_fields}
    assert first_column(MANUAL, "Training without a server") == {"tx.loaders", *tx.loaders.__all__}
    assert first_column(MANUAL, "Losses") == set(LOSSES)


def test_the_example_learns_its_sentence(server, capsys):
    example = code("docs/tx.md#starting-a-server", "python")
    example = example.replace("http://127.0.0.1:8000", server.url).replace("1e-3", "1e-2")
    example = example.replace("rank=8", "rank=8, seed=0").replace("range(20)", "range(40)")  # a random model is slower
    names = {}
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", server.model), names)
    names["service"].close("success").result()
    assert "is Lisbon." in capsys.readouterr().out


def test_the_commands_run_in_order(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("HuggingFaceTB").mkdir()
    Path("HuggingFaceTB/SmolLM2-135M-Instruct").symlink_to(llama)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": chat}))
    for command in doc_blocks.commands("tx"):
        name, *flags = command.arguments
        if command.runs:
            done = CliRunner().invoke(app, command.arguments, catch_exceptions=False)
            assert done.exit_code == 0, (command, done.output)
        else:
            assert Settings(**typer.main.get_command(app).commands[name].make_context(name, flags).params).base_model
    assert Path("out/adapter_model.safetensors").is_file()
    assert "revoked" in CliRunner().invoke(app, ["keys", "list"]).output


def test_the_added_family_matches_transformers_or_is_refused(tmp_path):
    changed = {}
    for path, source in doc_blocks.patched(code("docs/architecture.md#adding-a-model-family-to-tx", "diff")).items():
        exec(source, changed.setdefault(path.stem, {"__name__": f"tx.models.{path.stem}"}))
    open_model = changed["architecture"]["open_model"]
    full, sliding = (
        tiny.save_model(tmp_path / str(window), transformers.MistralConfig(**tiny.SHAPE, sliding_window=window))
        for window in (None, 8)
    )
    rows = tiny.sequences(64, 64)
    ours = logits_of(load_model(open_model(str(full)), ComputeSettings()), rows)
    np.testing.assert_allclose(ours, tiny.stock(full)(torch.tensor(rows)).logits.detach(), atol=1e-4, rtol=0)
    with pytest.raises(TxError, match="sliding window"):
        open_model(str(sliding))
