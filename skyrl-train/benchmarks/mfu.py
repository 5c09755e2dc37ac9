"""The model FLOPs utilization of the learner's step, on a model with random weights.

    python benchmarks/mfu.py [--model qwen3-4b --lora 32]
    torchrun --nproc-per-node 8 benchmarks/mfu.py --model qwen3-8b [--tensor-parallel 2]

It counts the products with weights and attention's products with visible keys, forward and backward, for the tokens
that were computed. So neither a shared prefix nor recomputed activations raise it.
"""

# ruff: noqa: E402
import argparse
import os
import statistics
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "skyrl-train"), str(ROOT / "skyrl-gym")]  # so that it runs from a bare clone

import torch
import torch.distributed as dist
from transformers import Qwen3Config

from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import LoraConfig, OptimizerConfig
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.fsdp.sharding import FsdpSharding, Grid
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models import fused_layers
from skyrl_train.models.cost import peak_memory_gb
from skyrl_train.models.hardware import choose_device, choose_dtype
from skyrl_train.models.loading import build_policy
from skyrl_train.models.lora import add_adapter
from skyrl_train.packing import TokenSequence, pack

SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
MODELS = {
    "tiny": (2, 64, 128, 4, 2, 16, 1024),
    "qwen3-0.6b": (28, 1024, 3072, 16, 8, 128, 151936),
    "qwen3-4b": (36, 2560, 9728, 32, 8, 128, 151936),
    "qwen3-8b": (36, 4096, 12288, 32, 8, 128, 151936),
}
# Dense bfloat16 TFLOP/s, by a part of the device's name. The first that matches counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def read_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="qwen3-0.6b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--attention", choices=["flex", "plain"], help="default: the best that works")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations")
    parser.add_argument("--uncompiled-layers", action="store_true", help="to see what compiling them gains")
    parser.add_argument("--peak-tflops", type=float, help="of one device; default: by its name, or else measured")
    for name, default, meaning in [
        ("prompts", 4, "for each rank"),
        ("group", 8, "replies a prompt"),
        ("prompt", 1024, "tokens"),
        ("reply", 1024, "tokens"),
        ("budget", 10240, "tokens a micro-batch"),
        ("lora", 0, "the adapter's rank; needs peft"),
        ("tensor-parallel", 1, "under torchrun"),
        ("sequence-parallel", 1, "under torchrun"),
        ("steps", 3, "timed, after one that compiles"),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} (default: {default})")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; to try it on a CPU, pass --device cpu --model tiny")
    if int(os.environ.get("WORLD_SIZE", 1)) % (options.tensor_parallel * options.sequence_parallel):
        parser.error("--tensor-parallel times --sequence-parallel must divide torchrun's number of ranks")
    return options


def model_config(name):
    return Qwen3Config(**dict(zip(SIZES.split(), MODELS[name], strict=True)), tie_word_embeddings=name != "qwen3-8b")


def make_learner(options, device, dtype):
    config = model_config(options.model)
    model, sharding = build_policy(config, torch.device("meta") if dist.is_initialized() else device), None
    adapter = add_adapter(model, LoraConfig(rank=options.lora), seed=0) if options.lora else None
    if dist.is_initialized():
        grid = Grid.of(device.type, options.tensor_parallel, options.sequence_parallel)
        sharding = FsdpSharding(model, grid, device, dtype, offload=False)
        for weight in map(sharding.local, model.parameters()):
            weight.normal_(std=0.02) if weight.dim() > 1 else weight.fill_(1)
    execution = Execution(options.budget, dtype, options.checkpointing, options.attention)
    return TorchLearner(model, OptimizerConfig(), execution, adapter, sharding=sharding)


def make_examples(options, ranks, vocabulary):
    random, examples = torch.Generator().manual_seed(0), []
    for _ in range(options.prompts * ranks):
        prompt = torch.randint(vocabulary, (options.prompt,), generator=random).tolist()
        for reply in torch.randint(vocabulary, (options.group, options.reply), generator=random).tolist():
            path = TokenSequence(prompt + reply, range(options.prompt, options.prompt + options.reply))
            examples.append(Example([path], torch.randn(1, generator=random).expand(options.reply)))
    return examples


def timed(device, work):
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    result = work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start, result


def peak_tflops(options, device, dtype, name):
    """And where the figure is from."""
    if options.peak_tflops:
        return options.peak_tflops, "given"
    if dtype == torch.bfloat16 and (known := [peak for part, peak in PEAKS.items() if part in name]):
        return known[0], "nominal"
    matrix = torch.randn((8192 if device.type == "cuda" else 1024,) * 2, device=device, dtype=dtype)
    seconds = min(timed(device, lambda: matrix @ matrix)[0] for _ in range(5))
    return 2 * len(matrix) ** 3 / seconds / 1e12, "measured on one large product"


def measure(options, device, ranks):
    dtype, objective = choose_dtype("auto", device), Objective("regular", "token_mean", AlgorithmConfig())
    fused_layers.COMPILER.works = not options.uncompiled_layers
    learner = make_learner(options, device, dtype)
    examples = make_examples(options, ranks, learner.model.config.vocab_size)

    def step():
        result = learner.forward_backward(examples, objective)
        if not 0 < (norm := learner.optim_step(1e-6)) < torch.inf:
            raise SystemExit(f"the gradient's norm is {norm}")
        return result

    times, results = zip(*(timed(device, step) for _ in range(1 + options.steps)), strict=True)
    seconds, result, paths = statistics.median(times[1:]), results[-1], [example.paths[0] for example in examples]
    pairs = sum(tree.pairs for tree in pack(paths, options.budget))
    tflops = (result.flops + 3 * learner.cost.forward(0, 0, pairs)) / seconds / ranks / 1e12
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    memory, (peak, source) = peak_memory_gb(device), peak_tflops(options, device, dtype, name)
    compiled = learner.way.fused and fused_layers.can_compile(device.type) and fused_layers.COMPILER.works
    kernels = f"attention by {learner.kernel}, layers {'compiled' if compiled else 'uncompiled'}"
    return {
        "setup": f"{options.model}, {ranks} x {name}, {dtype}, {kernels}",
        "seconds a step": f"{seconds:.3f}",
        "tokens computed a step": result.computed,
        "tokens computed a second": round(result.computed / seconds),
        "sequence tokens a second": round(sum(len(path.ids) for path in paths) / seconds),
        "peak memory, GB": f"{memory:.1f}",
        "TFLOP/s a device": f"{tflops:.3g} of {peak:.3g} ({source})",
        "MFU": f"{tflops / peak:.1%}",
    }


def main():
    options = read_options()
    device = choose_device(options.device)
    if "WORLD_SIZE" in os.environ:
        if device.type == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    figures = measure(options, device, int(os.environ.get("WORLD_SIZE", 1)))
    if os.environ.get("RANK", "0") == "0":
        print("\n".join(f"{name}: {value}" for name, value in figures.items()))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
