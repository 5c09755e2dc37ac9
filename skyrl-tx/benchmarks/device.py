"""Checks or times tx's learner and sampler on this machine's GPU, with random weights. check-gpu.sh runs it."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # a GPU machine may not have tx installed
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import jax
import numpy as np
import tiny
import torch
import transformers
from tx.models.architecture import open_model
from tx.models.decoder import Model
from tx.models.devices import configure_jax
from tx.models.loading import load_model
from tx.sampling.group import Group
from tx.sampling.params import SampleParams
from tx.sampling.sampler import Sampler
from tx.settings import ComputeSettings
from tx.training.learner import Learner

QWEN3_600M = dict(vocab_size=151_936, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, head_dim=128)
QWEN3_600M |= dict(num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True, dtype="bfloat16")


def sample(sampler: Sampler, adapters: list[Any], prompts: list[list[int]], **params: Any) -> list[Group]:
    settings = SampleParams(seed=0, **params)
    groups = [Group(one, np.array(each, np.int32), settings) for one, each in zip(adapters, prompts, strict=True)]
    while waiting := [group for group in groups if not group.finished]:
        for group in waiting:
            while group.waiting and sampler.admit(group):
                pass
        sampler.step()
    return raising(groups)


def train(model: Model, adapters: list[Any], batch: list[list[int]]) -> list[Any]:
    jobs = [tiny.job_of(adapter, batch) for adapter in adapters]
    tiny.finish(Learner(model, ComputeSettings()), *jobs)
    return raising(jobs)


def raising(work: list[Any]) -> list[Any]:
    for each in work:
        if each.error is not None:
            raise each.error
    return work


def attention_of(model: Model) -> str:
    return model.layers[-1].mixer.kernel.fused or "not fused"


def check(folder: Path, family: str, dtype: str, on_gpu: bool) -> None:
    """Compares two adapters' logprobs, gradient and samples with peft's, which runs on the CPU in float32."""
    architecture = open_model(str(tiny.save_model(folder / "model", tiny.CONFIGS[family]())))
    model, batch = load_model(architecture, ComputeSettings(dtype=dtype)), tiny.sequences(20, 41, 2, 70)
    adapters = [tiny.trained_adapter(architecture, 4, seed) for seed in (0, 1)]
    job = train(model, adapters, batch)[1]
    group = sample(Sampler(model, str, ComputeSettings()), adapters, batch[:2], max_tokens=8, top_p=0.9)[1]

    reference = tiny.in_peft(architecture, adapters[1], folder / "adapter")
    expected = torch.cat([tiny.next_logprobs(reference, each) for each in batch])
    (-expected.sum()).backward()
    gradient = tiny.gradient_beside_pefts(architecture, job, reference, folder / "gradient")
    ours, theirs = (torch.cat([each[name].ravel() for name in gradient[0]]) for each in gradient)
    drawn = tiny.next_logprobs(reference, batch[1] + group.samples[0].tokens)[-8:].detach().numpy()
    gaps = {
        "logprobs": np.abs(job.logprobs[:, 0] - expected.detach().numpy()).mean(),
        "gradient": ((ours - theirs).norm() / theirs.norm()).item(),
        "samples": np.abs(group.samples[0].record["logprobs"] - drawn).mean(),
    }
    print("gaps:", *(f"{name} {gap:.1g}," for name, gap in gaps.items()), f"attention {attention_of(model)}")
    if not all(gap < (1e-4 if dtype == "float32" else 0.15) for gap in gaps.values()):
        sys.exit("tx differs from peft")
    if on_gpu and dtype == "bfloat16" and attention_of(model) != "cudnn":
        sys.exit("cuDNN's attention did not pass its check")


def speed(folder: Path, on_gpu: bool) -> None:
    """Times 64 samples of eight adapters, and the gradient of two adapters, after a round that compiles them."""
    config = transformers.Qwen3Config(**QWEN3_600M) if on_gpu else tiny.CONFIGS["qwen3"]()
    model = load_model(open_model(str(tiny.save_model(folder, config))), ComputeSettings())
    adapters = [tiny.trained_adapter(model.architecture, 32 if on_gpu else 4, seed) for seed in range(8)]
    length, batch = (256, tiny.sequences(*[1025] * 8)) if on_gpu else (4, tiny.sequences(20, 41, 2, 70))

    def rate(tokens: int, work: Callable[[], Any]) -> str:
        work()
        start = time.perf_counter()
        work()
        return f"{tokens / (time.perf_counter() - start):.0f}"

    def draw() -> None:
        sampler = Sampler(model, str, ComputeSettings())
        sample(sampler, adapters, tiny.sequences(*[length] * 8), max_tokens=length, num_samples=8)

    sampled = rate(64 * length, draw)
    trained = rate(2 * sum(len(each) - 1 for each in batch), lambda: train(model, adapters[:2], batch))
    print(f"tokens a second: {sampled} sampled, {trained} trained, attention {attention_of(model)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", *tiny.CONFIGS], help="the speed, or a family to check")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16", help="of a check")
    parser.add_argument("--cpu", action="store_true", help="go on without a GPU, to try this script")
    options = parser.parse_args()
    if not (on_gpu := jax.default_backend() == "gpu") and not options.cpu:
        sys.exit("JAX finds no GPU; install skyrl-tx's `gpu` extra")
    with tempfile.TemporaryDirectory() as folder:
        configure_jax(Path(folder, "compiled"))
        if options.what == "speed":
            speed(Path(folder, "model"), on_gpu)
        else:
            check(Path(folder), options.what, options.dtype, on_gpu)


if __name__ == "__main__":
    main()
