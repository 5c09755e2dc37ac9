"""Several base models on one server, and what the cookbook makes of each one's downloads."""

import os
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.numpy
import tinker
import tiny
import torch
import transformers
from serving import WAIT, datum, logprobs_of, sample, score, train
from tiers import slow_except
from tinker_cookbook import weights
from tinker_cookbook.exceptions import WeightsMergeError

BATCH = tiny.sequences(20, 31)


def test_runs_and_samples_of_different_models_go_on_side_by_side(server, folder_of):
    names = [str(folder_of(family)) for family in ("llama", "qwen3_5", "qwen2")]
    assert set(names) < {
        each.model_name for each in server.rest().get_server_capabilities().result(WAIT).supported_models
    }
    trainers = [server.trainer(model=name) for name in names]
    samplers = [server.client().create_sampling_client(base_model=name).result(WAIT) for name in names]
    passes = [each.forward_backward([*map(datum, BATCH)], "cross_entropy") for each in trainers]
    scores = [each.compute_logprobs(tinker.ModelInput.from_ints(BATCH[0])) for each in samplers]
    for name, trainer, output, scored in zip(names, trainers, passes, scores, strict=True):
        expected = tiny.next_logprobs(tiny.stock(name), BATCH[0]).detach()
        np.testing.assert_allclose(logprobs_of(output.result(WAIT))[:19], expected, atol=1e-4)
        np.testing.assert_allclose(scored.result(WAIT)[1:], expected, atol=1e-4)
        assert server.rest().get_training_run(trainer.model_id).result(WAIT).base_model == name

    path = trainers[1].save_weights_for_sampler("hybrid").result(WAIT).path
    drawn = sample(server.client().create_sampling_client(path).result(WAIT), BATCH[0]).sequences[0]
    np.testing.assert_allclose(drawn.logprobs, score(trainers[1], [BATCH[0] + drawn.tokens])[-6:], atol=1e-4)
    with pytest.raises(tinker.BadRequestError, match="belongs to the base model"):
        server.client().create_sampling_client(path, base_model=names[0]).result(WAIT)


def test_a_folder_answers_to_any_path_of_it(server, llama, tmp_path):
    (tmp_path / "link").symlink_to(llama)
    for name in (os.path.relpath(llama), f"{llama}/", tmp_path / "link"):
        assert server.trainer(model=name).get_info().model_data.model_name == server.model


@pytest.fixture
def downloaded(server, tmp_path, monkeypatch):
    """Trains an adapter, and has the cookbook download it. Gives its folder, and its logprobs in tx."""
    monkeypatch.setenv("TINKER_API_KEY", "tml-one")

    def download(model, **targets):
        trainer = server.trainer(model=model, **targets)
        before = logprobs_of(train(trainer, BATCH))
        path = trainer.save_weights_for_sampler("final").result(WAIT).path
        weights.download(tinker_path=path, output_dir=str(tmp_path / "download"), base_url=server.url)
        after = logprobs_of(trainer.forward_backward([*map(datum, BATCH)], "cross_entropy").result(WAIT))
        assert np.abs(after - before).mean() > 0.1
        return trainer, dict(base_model=str(model), adapter_path=str(tmp_path / "download")), after

    return download


def assert_gives(model, expected):
    found = torch.cat([tiny.next_logprobs(model, each) for each in BATCH])
    np.testing.assert_allclose(found.detach(), expected, atol=2e-4)


@pytest.mark.parametrize("family", slow_except(tiny.CONFIGS, "llama", "qwen3_5"))
def test_the_cookbook_builds_a_model_and_an_adapter_with_our_logprobs(family, server, downloaded, folder_of, tmp_path):
    folder = folder_of(family)
    trainer, source, expected = downloaded(folder)
    weights.build_hf_model(**source, output_path=str(tmp_path / "merged"))
    assert_gives(tiny.stock(tmp_path / "merged"), expected)

    server.download(trainer, tmp_path / "direct")
    assert_gives(tiny.stock(folder, tmp_path / "direct"), expected)

    weights.build_lora_adapter(**source, output_path=str(tmp_path / "adapter"))
    if family == "qwen3_5_moe":
        # The cookbook writes a tensor for each expert, for vLLM. peft fuses this family's only in the text model, and
        # only if the config names the fused parameters, as the download's does.
        shutil.copy(Path(source["adapter_path"], "adapter_config.json"), tmp_path / "adapter")
        tensors = safetensors.numpy.load_file(file := tmp_path / "adapter" / "adapter_model.safetensors")
        safetensors.numpy.save_file({name.replace("language_model.", ""): tensors[name] for name in tensors}, file)
        base = tiny.stock(folder)
    else:
        base = tiny.class_for(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    assert_gives(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), expected)


def test_a_tied_unembedding_that_is_trained_alone_loads_in_peft_and_is_never_merged(
    server, downloaded, llama, tmp_path
):
    _, source, expected = downloaded(llama, train_attn=False, train_mlp=False)
    weights.build_lora_adapter(**source, output_path=str(tmp_path / "adapter"))
    for folder in (source["adapter_path"], tmp_path / "adapter"):
        assert_gives(tiny.stock(llama, folder), expected)
    with pytest.raises(WeightsMergeError, match="lm_head"):
        weights.build_hf_model(**source, output_path=str(tmp_path / "merged"))


@pytest.mark.parametrize(("family", "adapted"), [("llama", False), ("qwen3_5", False), ("qwen2", True)])
def test_a_run_says_whether_its_unembedding_is_adapted(family, adapted, server, folder_of):
    path = server.trainer(model=folder_of(family)).save_state("fresh").result(WAIT).path
    assert server.rest().get_weights_info_by_tinker_path(path).result(WAIT).train_unembed == adapted
