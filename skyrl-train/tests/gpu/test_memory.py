"""The dry run's activations against what the learner really holds, at the widths of real models."""

import gc
import re

import fused_cases
import pretend_cuda
import pytest
import tiny
import torch
from typer.testing import CliRunner

from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import LoraConfig, OptimizerConfig
from skyrl_train.entrypoints.cli import app
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models.loading import build_policy
from skyrl_train.models.lora import add_adapter
from skyrl_train.packing import TokenSequence

pytestmark = pytest.mark.gpu

TOKENS, LAYERS = 8192, 4  # a micro-batch's default; each further layer adds just as much
WIDTHS = {
    "1.7B": {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32},
}


def foreseen(config, folder, rank, checkpointing):
    """Bytes saved for the backward pass, and at the peak."""
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    settings = ["data.train_data=generated:smallest_number:train", "environment.env_class=smallest_number"]
    settings += [f"trainer.policy.model={{path: {folder}, lora: {{rank: {rank}}}}}", "trainer.gpu_memory_gb=500"]
    printed = CliRunner().invoke(app, ["rl", "--dry-run", *settings, f"trainer.gradient_checkpointing={checkpointing}"])
    saved, transient = (float(size) * 1e9 for size in re.findall(r"([\d.]+)  training: ", printed.output))
    return saved, saved + transient


def measured(config, rank, checkpointing):
    model = build_policy(config, torch.device("meta" if pretend_cuda.is_on() else "cuda"))
    for weight in model.parameters() if rank else ():  # as `load_policy` holds a frozen base
        weight.data = weight.data.to(torch.bfloat16 if weight.dim() > 1 else torch.float32)
    adapter = add_adapter(model, LoraConfig(rank=rank), seed=0) if rank else None
    learner = TorchLearner(model.to("cuda"), OptimizerConfig(), Execution(None, torch.bfloat16, checkpointing), adapter)
    saved = []
    model.model.register_forward_hook(lambda *unused: saved.append(torch.cuda.memory_allocated()))
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    example = Example([TokenSequence([5] * (TOKENS + 1), range(1, TOKENS + 1))], torch.ones(TOKENS))
    learner.forward_backward([example], Objective("regular", "token_mean", AlgorithmConfig()))
    return saved[0] - before, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("rank", [0, 32], ids=["full", "lora"])
@pytest.mark.parametrize("width", WIDTHS)
def test_the_dry_run_foresees_a_micro_batchs_memory(tmp_path, width, rank, checkpointing):
    shape = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
    config = tiny.config("qwen3", num_hidden_layers=LAYERS, **shape, **WIDTHS[width])
    with fused_cases.compiling(None):  # which a run must have room for, since the compiler may fail
        plain = measured(config, rank, checkpointing)
    estimate, compiled = foreseen(config, tmp_path, rank, checkpointing), measured(config, rank, checkpointing)
    assert estimate == pytest.approx(plain, rel=0.15)
    assert all(found <= 1.01 * most for found, most in zip(compiled, plain, strict=True))
