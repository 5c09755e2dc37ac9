"""The native engine's sampling speed on one GPU, on a model with random weights.

    python benchmarks/sampling_speed.py [--model qwen3-4b]

No token ends a reply, and the time includes the prompts.
"""

import argparse
import asyncio
import time

import torch
from mfu import MODELS, model_config

from skyrl_gym.rollout import SamplingParams
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.models.cost import peak_memory_gb
from skyrl_train.models.hardware import choose_device, choose_dtype
from skyrl_train.models.loading import build_policy


def read_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="qwen3-0.6b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    for name, default, meaning in [
        ("prompts", 32, "at once"),
        ("group", 8, "replies a prompt"),
        ("prompt", 150, "tokens"),
        ("reply", 400, "tokens"),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} (default: {default})")
    return parser.parse_args()


async def measure(options):
    device, config = choose_device(options.device), model_config(options.model)
    dtype, replies = choose_dtype("auto", device), options.prompts * options.group
    room = replies * (options.prompt + options.reply)
    engine = NativeEngine(config, lambda ids: "", kv_tokens=room, device=device, dtype=dtype, max_num_seqs=replies)
    await engine.update_weights(build_policy(config, device).state_dict(), 0)
    for tokens in (4, options.reply):  # the first round warms up
        prompts = torch.randint(config.vocab_size, (options.prompts, options.prompt)).tolist() * options.group
        started = time.perf_counter()
        asked = (engine.sample(ids, SamplingParams(max_tokens=tokens, seed=at)) for at, ids in enumerate(prompts))
        drawn = sum(len(sample.ids) for sample in await asyncio.gather(*asked))
        seconds = time.perf_counter() - started
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    return {
        "setup": f"{options.model}, {name}, {dtype}, {replies} replies of {options.reply} tokens",
        "sampled tokens a second": round(drawn / seconds),
        "peak memory, GB": f"{peak_memory_gb(device):.1f}",
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    print("\n".join(f"{name}: {value}" for name, value in asyncio.run(measure(read_options())).items()))
