"""A step, a checkpoint and an export, in one process and sharded, against stock transformers on the CPU."""

import functools
import subprocess
import sys
from pathlib import Path

import device_cases as cases
import fused_cases
import pytest
import tiny
import torch
from ranks import Ranks
from stored_shards import read_whole

from skyrl_train.learners.base import Execution

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.1}
# Ranks, and their settings.
MODES = {
    "fsdp1": (1, {}),
    "offload": (1, {"fsdp_config": {"cpu_offload": True}}),
    "fsdp2": (2, {}),
    "tensor": (2, {"tensor_parallel_size": 2}),
    "sequence": (2, {"sequence_parallel_size": 2}),
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda architecture: tiny.save(tmp_path_factory.mktemp("model"), architecture, head_dim=16))


@pytest.fixture(scope="module")
def ranks(device):
    with Ranks(2, device.type, preload=["device_cases"]) as ranks:
        yield ranks


def logprobs_of(model):
    return torch.cat([tiny.stock_logprobs(model, path.ids, path.targets) for path in cases.paths()])


def assert_equal_to_stock(folder, output, before, after, tolerance):
    stock = tiny.stock(folder)
    expected = logprobs_of(stock)
    (-expected * torch.cat([example.advantages for example in cases.examples()])).mean().backward()
    moments = read_whole(output / "state")
    ours = torch.cat([moments[f"{name}:exp_avg"].flatten() for name, _ in stock.named_parameters()])
    theirs = torch.cat([parameter.grad.flatten() for parameter in stock.parameters()])
    assert (ours - theirs).norm() < tolerance * theirs.norm()
    torch.testing.assert_close(before, expected, rtol=tolerance, atol=0)
    torch.testing.assert_close(after, logprobs_of(tiny.stock(output / "export")), rtol=tolerance, atol=0)
    assert (after - before).abs().max() > 0.05


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_moe"])
def test_one_process(model_of, tmp_path, device, architecture, dtype):
    scores = cases.step_and_resume(model_of(architecture), device, dtype, tmp_path)
    assert_equal_to_stock(model_of(architecture), tmp_path, *scores, TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "recomputes", "rank"), [(torch.float32, False, 0), (torch.bfloat16, True, 0), (torch.bfloat16, False, 4)]
)
def test_the_layers_are_compiled_once_and_give_the_plain_gradient(model_of, dtype, recomputes, rank):
    """It fails if they give way. FlexAttention is left out, so that only their own compilations count."""
    fused_cases.compare(model_of("qwen3"), torch.device("cuda"), Execution(None, dtype, recomputes, "plain"), rank)


@pytest.mark.real_gpu
@pytest.mark.parametrize(("architecture", "dtype"), [("llama", torch.float32), ("qwen3_moe", torch.bfloat16)], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_sharded(ranks, model_of, tmp_path, device, mode, architecture, dtype):
    count, parallelism = MODES[mode]
    if device.type == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    scores = ranks.run(count, cases.step_and_resume, model_of(architecture), device, dtype, tmp_path, **parallelism)
    assert_equal_to_stock(model_of(architecture), tmp_path, *scores[0], TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_a_step_leaves_no_cached_memory(model_of):
    learner = cases.learner_of(model_of("llama"), torch.device("cuda"), Execution())
    learner.forward_backward(cases.examples(), cases.OBJECTIVE)
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    learner.optim_step(1e-3)
    assert torch.cuda.memory_reserved() < reserved - 2**29


@pytest.mark.real_gpu
def test_the_benchmark_prints_mfu_without_the_packages_other_dependencies(device):
    absent = ["fastapi", "hypothesis", "peft", "pyarrow", "ray", "uvicorn", "zstandard"]
    script = Path(__file__).parents[2] / "benchmarks" / "mfu.py"
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}))\n"
    code += f"runpy.run_path({str(script)!r}, None, '__main__')"
    words = f"--model tiny --device {device.type} --prompt 40 --reply 21 --group 2 --prompts 1 --peak-tflops 0.001"
    done = subprocess.run([sys.executable, "-c", code, *words.split()], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    figures = dict(line.split(": ") for line in done.stdout.splitlines())
    assert figures["tokens computed a step"] == "80" and float(figures["MFU"].rstrip("%")) > 0
