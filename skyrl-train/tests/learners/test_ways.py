"""The way that a model is run is chosen by measuring, and a wrong one never passes in silence."""

import json
import shutil
from pathlib import Path

import families
import learner_cases as cases
import pytest
import sweep
import tiny
import torch
from transformers import MistralConfig, T5Config
from transformers.models.llama import modeling_llama

from skyrl_train import packing, train
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import ConfigError, ModelError, TrainingError
from skyrl_train.inference_engines.native.decoders import choose_decoding
from skyrl_train.learners.base import Execution
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.learners.way_probe import choose_way
from skyrl_train.learners.ways import Way
from skyrl_train.models.anatomy import context_length
from skyrl_train.models.loading import load_policy
from skyrl_train.models.source import open_model
from skyrl_train.setup.learners import check_ranks


def test_a_run_says_which_way_it_took_and_why_no_faster_one(configure, family_model, caplog):
    caplog.set_level("INFO")
    train(configure(f"trainer.policy.model.path={family_model('lfm2')}", "trainer.max_training_steps=1"))
    assert "forked, computing a shared prefix once; not flat: " in caplog.text
    assert "on its own cache; not the prefix cache: " in caplog.text


def test_a_key_forces_a_slower_way_to_the_same_result(configure, tmp_path):
    lines = {
        way: train(
            configure(f"trainer={{prefix_sharing: {way}, max_training_steps: 1, output_dir: {tmp_path / way}}}")
        ).metrics[-1]
        for way in ("auto", "flat", "forked", "plain")
    }
    for line in lines.values():
        assert line["policy/grad_norm"] == pytest.approx(lines["auto"]["policy/grad_norm"], rel=1e-4)
    assert lines["plain"]["tokens/computed"] > 2 * lines["forked"]["tokens/computed"]
    decodings = [choose_decoding(tiny.config(), way).name for way in lines]
    assert decodings == ["fused", "paged", "stateful", "stateful"]


@pytest.mark.parametrize(
    "changes",
    [{"hidden_act": "gelu"}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}],
    ids=["another activation", "dynamic RoPE"],
)
def test_a_llama_with_other_layers_is_still_exact(tmp_path, changes):
    assert sweep.grpo_step(tiny.save(tmp_path, **changes)).verdict == "exact"


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_a_long_run_goes_in_pieces_to_the_same_gradient(family_model, monkeypatch, family):
    monkeypatch.setattr(packing, "PIECE", 4)
    [tree] = packing.pack([packing.TokenSequence(range(401), [400])], 1000)
    stems, leaves = packing.fork_calls(tree, share=True)
    assert [(len(call.rows[0]), call.stem) for call in stems + leaves] == [(50, at) for at in (None, *range(7))]
    result = sweep.grpo_step(family_model(family))
    assert (result.verdict, result.learner) == ("exact", "forked")


def test_the_twin_of_a_full_size_model_crosses_its_window():
    """Mistral's is 4,096 tokens, which no probe reaches. Our fused layers have none."""
    assert choose_decoding(MistralConfig()).name == "paged"
    assert choose_decoding(MistralConfig(sliding_window=None)).name == "fused"


def test_longrope_ends_the_context_where_it_would_rotate_old_tokens_anew():
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", **factors}
    assert context_length(families.config("phi3", original_max_position_embeddings=64, rope_parameters=rope)) == 64


def test_the_first_step_finds_a_mistake_that_sampler_and_learner_share(configure, monkeypatch, write_rows):
    """Only long sequences show it, so the twin does not; and only stock attention has it, so the gap would not."""
    rows = write_rows([{"prompt": f"{n} the quick brown fox " * 5, "row": n} for n in range(2)])
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def with_a_window(module, query, key, value, mask, **keywords):
        sees = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril().triu(-45)
        return sdpa(query, key, value, sees, enable_gqa=True).transpose(1, 2), None

    monkeypatch.setitem(modeling_llama.ALL_ATTENTION_FUNCTIONS, "sdpa", with_a_window)
    with pytest.raises(TrainingError, match="off by .* from those of transformers' own forward pass.*prefix_sharing"):
        train(
            configure(f"data.train_data={rows}", f"environment.env_class={Path(__file__).parents[1]}/envs.py:Variety")
        )


def test_a_flat_pass_over_a_hybrid_is_wrong_without_an_error_so_the_check_must_find_it(family_model):
    model = load_policy(family_model("lfm2"), torch.device("cpu"))
    learner = TorchLearner(model, OptimizerConfig(), Execution(checks=True), way=Way("flat"))
    with pytest.raises(TrainingError, match="the flat way"):
        learner.forward_backward(cases.batch()[::-1], cases.REGULAR)


def test_a_model_that_is_no_causal_language_model_is_refused(tmp_path):
    with pytest.raises(ModelError, match="no causal language model, since a token sees those after it"):
        choose_way(families.config("bert"))
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="a 't5' model is no causal language model"):
        open_model(str(tmp_path))


def test_a_model_with_code_of_its_own_is_refused_unless_only_its_tokenizer_is_needed(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (folder / "own.py").write_text("raise SystemExit('its code ran')")
    with pytest.raises(ModelError, match="it needs code of its own"):
        open_model(str(folder))
    assert open_model(str(folder), computed_here=False).vocabulary == len(tiny.TOKENS)


@pytest.mark.parametrize("keys", ["trainer.strategy=megatron", "trainer.policy.sequence_parallel_size=2"])
def test_strategies_that_know_layers_by_name_refuse_other_families(configure, family_model, keys):
    config = configure("trainer.strategy=fsdp2", keys)
    with pytest.raises(ConfigError, match="is a 'gpt_oss' model, and only llama, .* use trainer.strategy=fsdp2"):
        check_ranks(config, {"policy": open_model(family_model("gpt_oss"))}, "policy", 2)
