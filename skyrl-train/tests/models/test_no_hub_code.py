"""Loading a model fetches no code, whatever its config names. tests/gpu covers what transformers does on a GPU."""

import json
import shutil

import pytest
import torch

from skyrl_train.models.loading import load_policy, skeleton
from skyrl_train.models.source import open_model


@pytest.mark.parametrize("prefix", ["", "_"])
def test_kernels_that_a_config_names_are_not_fetched(tiny_model, tmp_path, monkeypatch, prefix):
    folder = shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "model")
    named = {f"{prefix}attn_implementation": "someone/attention", f"{prefix}experts_implementation": "sonicmoe"}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | named))
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *a, **k: pytest.fail("fetched"))
    for model in (skeleton(open_model(str(folder)).config), load_policy(str(folder), torch.device("cpu"))):
        assert not model.use_kernels and model.config._experts_implementation != "sonicmoe"
        assert "/" not in model.config._attn_implementation
