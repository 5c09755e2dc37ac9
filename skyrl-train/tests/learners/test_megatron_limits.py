"""What Megatron-Core's learners refuse at the start. None of it needs the package, or any weights."""

import subprocess
import sys

import pytest
import tiny

from skyrl_train import load_config
from skyrl_train.error import ConfigError
from skyrl_train.setup.context import open_models
from skyrl_train.setup.learners import check_megatron

POLICY, REF = "trainer.policy.megatron_config.", "trainer.ref.megatron_config."
TP2 = f"{POLICY}tensor_model_parallel_size=2"


@pytest.fixture
def check(tmp_path):
    def run(role, ranks, *settings, architecture="llama", **changes):
        tiny.config(architecture, **changes).save_pretrained(tmp_path)
        tiny.tokenizer().save_pretrained(tmp_path)
        config = load_config([f"trainer.policy.model.path={tmp_path}", "trainer.strategy=megatron", *settings])
        check_megatron(config, open_models(config, [role]), role, ranks)

    return run


@pytest.mark.parametrize(
    ("architecture", "changes", "ranks", "setting", "says"),
    [
        ("llama", {}, 3, "tensor_model_parallel_size=2", "multiple of 2 ranks, and there are 3"),
        ("llama", {}, 3, "tensor_model_parallel_size=3", "tensor_model_parallel_size is 3.*attention heads"),
        ("llama", {"intermediate_size": 49}, 2, "tensor_model_parallel_size=2", "MLP width"),
        ("qwen3", {"num_attention_heads": 6, "num_key_value_heads": 3}, 2, "tensor_model_parallel_size=2", "key-value"),
        ("llama", {}, 8, "context_parallel_size=8", "context_parallel_size is 8.*attention heads"),
        ("llama", {}, 3, "pipeline_model_parallel_size=3", "only 2 layers"),
        ("llama", {}, 2, "expert_model_parallel_size=2", "expert_model_parallel_size is set.*no experts"),
        ("llama", {}, 2, "expert_tensor_parallel_size=2", "expert_tensor_parallel_size is set.*no experts"),
        ("qwen3_moe", {}, 3, "expert_model_parallel_size=3", r"experts \(4\)"),
        ("qwen3_moe", {}, 3, "expert_tensor_parallel_size=3", "expert_tensor_parallel_size is 3.*expert width"),
    ],
)
def test_a_split_that_does_not_fit(check, architecture, changes, ranks, setting, says):
    with pytest.raises(ConfigError, match=says):
        check("policy", ranks, POLICY + setting, architecture=architecture, **changes)


def test_a_reference_on_the_policys_ranks_is_split_like_the_policy(check):
    check("ref", 4, TP2)
    check("ref", 4, TP2, f"{REF}tensor_model_parallel_size=2", f"{REF}expert_tensor_parallel_size=2")
    with pytest.raises(ConfigError, match="trainer.ref.megatron_config differs.*ref_num_gpus_per_node"):
        check("ref", 4, TP2, f"{REF}pipeline_model_parallel_size=2")
    own = ("trainer.placement.policy_num_gpus_per_node=4", "trainer.placement.ref_num_gpus_per_node=2")
    check("ref", 2, TP2, f"{REF}pipeline_model_parallel_size=2", *own)


def test_a_dense_reference_may_share_the_ranks_of_an_moe(check, tiny_model):
    settings = (f"{POLICY}expert_model_parallel_size=2", f"trainer.ref.model.path={tiny_model()}")
    check("ref", 2, *settings, architecture="qwen3_moe")


def test_the_auxiliary_loss_needs_experts(check):
    with pytest.raises(ConfigError, match="moe_aux_loss_coef"):
        check("policy", 1, "trainer.policy.moe_aux_loss_coef=0.1")


@pytest.mark.parametrize("key", ["moe_expert_capacity_factor", "transformer_config_kwargs.moe_token_drop_policy"])
def test_token_dropping_is_refused_by_name(key):
    with pytest.raises(ConfigError, match=f"{key.rpartition('.')[2]} is for token dropping"):
        load_config([f"{POLICY}{key}=1"])


def test_the_checks_do_not_import_megatron():
    code = "import sys, skyrl_train.setup.learners; sys.exit('megatron' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0
