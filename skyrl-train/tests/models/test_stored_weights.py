"""Reading and writing a model's files a tensor at a time, against transformers doing it whole."""

import pytest
import tiny
import torch
from safetensors.torch import load_file

from skyrl_train.error import ModelError
from skyrl_train.models import saving
from skyrl_train.models.distributed import ALONE
from skyrl_train.models.stored_weights import StoredWeights


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 10_000}, {"save_original_format": False}], ids=str)
def test_reading_each_layout(tiny_model, tmp_path, architecture, options):
    model = tiny.stock(tiny_model(architecture), torch.bfloat16)
    model.save_pretrained(tmp_path, **options)
    stored = StoredWeights(str(tmp_path), model.config)
    for name, weight in model.state_dict().items():
        assert stored.read(name, weight.shape).equal(weight)
        assert stored.read(name, weight.shape, slice(1, 3)).equal(weight[1:3])


def test_files_that_are_absent_damaged_or_of_another_shape_are_named(tmp_path):
    config, file = tiny.config(), tmp_path / "model.safetensors"
    with pytest.raises(ModelError, match="has no model.safetensors"):
        StoredWeights(str(tmp_path), config)
    with pytest.raises(ModelError, match=r"model.norm.weight as \(32,\), and its config makes it \(64,\)"):
        StoredWeights(tiny.save(tmp_path), config).read("model.norm.weight", (64,))
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ModelError, match="cannot load the weights"):
        StoredWeights(str(tmp_path), config)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_an_export_in_several_files_holds_what_transformers_writes(tiny_model, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(saving, "FILE_BYTES", 10_000)
    folder = tiny_model(architecture)
    model = tiny.stock(folder)
    saving.export_model(tmp_path, folder, model.config, model.state_dict(), ALONE)
    files = [load_file(file) for file in tmp_path.glob("*.safetensors")]
    written = {name: tensor for file in files for name, tensor in file.items()}
    assert len(files) > 3
    torch.testing.assert_close(written, load_file(f"{folder}/model.safetensors"), rtol=0, atol=0)
    torch.testing.assert_close(tiny.stock(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
