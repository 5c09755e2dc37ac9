"""Times sampling beside transformers, SGLang and llama.cpp. docs/benchmarks.md has the method and the figures."""

import argparse
import asyncio
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from llama_cpp_peer import seconds_of_llama_cpp
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import GROUP_SIZE, MODEL, WORKLOADS

from skyrl_gym.rollout import Sampler, SamplingParams
from skyrl_train import load_config, open_engine
from skyrl_train.compute import tune_allocator
from skyrl_train.placement.launcher import LocalLauncher
from skyrl_train.setup.context import open_context
from skyrl_train.setup.engines import Engines

SHORT = WORKLOADS["short"]
SETTINGS = [f"trainer.policy.model.path={MODEL}", "trainer.device=cpu"]
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}


def prompts() -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return [tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in SHORT.prompts()]


async def seconds_of(sampler: Sampler) -> float:
    """No token ends a reply, so that every side draws as many. The warm-up shares no prefix with the prompts."""
    batch = [ids for ids in prompts() for _ in range(GROUP_SIZE)]
    for prompt_ids, tokens in (([ids[::-1] for ids in batch], 4), (batch, SHORT.max_tokens)):
        started = time.perf_counter()
        asked = [sampler.sample(ids, SamplingParams(max_tokens=tokens, seed=at)) for at, ids in enumerate(prompt_ids)]
        assert all(len(sample.ids) == tokens for sample in await asyncio.gather(*asked))
    return time.perf_counter() - started


def ours(options: Any) -> float:
    async def timed() -> float:
        async with open_engine(load_config(SETTINGS)) as (sampler, _, _):
            return await seconds_of(sampler)

    return asyncio.run(timed())


def transformers(options: Any) -> float:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    batch = tokenizer.pad({"input_ids": [ids for ids in prompts() for _ in range(GROUP_SIZE)]}, return_tensors="pt")
    for tokens in (4, SHORT.max_tokens):
        started = time.perf_counter()
        ids = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=tokens, eos_token_id=None)
        assert ids.shape[1] == batch["input_ids"].shape[1] + tokens
    return time.perf_counter() - started


def sglang(options: Any) -> float:
    config = load_config([*SETTINGS, "generator.backend=sglang", f"generator.engine_python={options.sglang}"])
    with LocalLauncher(config) as launcher, contextlib.closing(Engines(open_context(config), launcher)) as engines:
        return asyncio.run(seconds_of(engines.engine()))


def llama_cpp(options: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        length, replies = round(fmean(map(len, prompts()))), SHORT.questions * GROUP_SIZE
        return seconds_of_llama_cpp(options.llama_cpp, Path(folder), length, replies, SHORT.max_tokens)


SIDES = {side.__name__: side for side in (ours, transformers, sglang, llama_cpp)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sglang", metavar="PYTHON", help="of an environment that has SGLang")
    parser.add_argument("--llama-cpp", metavar="PROGRAM", help="llama-batched-bench")
    parser.add_argument("--rounds", type=int, default=2, help="times that the sides alternate")
    parser.add_argument("--only", choices=SIDES, help="run one side in this process")
    options = parser.parse_args()
    if options.only:
        tune_allocator()
        print(json.dumps(SIDES[options.only](options)))
        return
    seconds: dict[str, list[float]] = {name: [] for name in SIDES if getattr(options, name, True)}
    for name in [*seconds] * options.rounds:
        command = ["env", *map("=".join, ALLOCATOR.items()), sys.executable, *sys.argv, "--only", name]
        seconds[name].append(json.loads(subprocess.check_output(command).splitlines()[-1]))
        print(name, seconds[name][-1], file=sys.stderr)
    rates = {name: SHORT.questions * GROUP_SIZE * SHORT.max_tokens / fmean(each) for name, each in seconds.items()}
    print("| | tokens a second | ours is faster by |\n|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.0f} | {rates['ours'] / rate:.2f} |")


if __name__ == "__main__":
    main()
