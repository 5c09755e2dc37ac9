"""Loading a model fetches no code, whatever its config names."""

import json
import shutil
import sys

import pytest
import torch

from skyrl_train.models.loading import import_bitsandbytes, load_policy, skeleton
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


@pytest.mark.gpu
def test_a_model_on_a_gpu_fetches_no_kernels_when_its_mode_changes(tiny_model):
    model = load_policy(tiny_model("qwen3"), torch.device("cuda")).train()
    assert model(torch.tensor([[1, 2, 3]], device="cuda")).logits.isfinite().all() and not model.use_kernels


def test_bitsandbytes_is_imported_without_the_package_that_fetches_kernels(tmp_path, monkeypatch):
    """With a stand-in, since the real one reaches for that package only on some processors."""
    (tmp_path / "bitsandbytes.py").write_text("try:\n import kernels\nexcept ImportError:\n kernels = None")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    monkeypatch.setitem(sys.modules, "kernels", json)
    assert import_bitsandbytes.__wrapped__() and sys.modules["bitsandbytes"].kernels is None
    assert sys.modules["kernels"] is json
