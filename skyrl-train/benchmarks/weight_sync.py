"""Bytes and seconds of each weight sync, after real optimizer steps: `python benchmarks/weight_sync.py`.

The learner trains float32 weights, and the engine is sent bfloat16. Except for `memory`, the engine is a native
server in another process. `ipc` needs a GPU, and `broadcast` a CPU or a GPU for each side.
"""

import argparse
import asyncio
import contextlib
import gc
import statistics
import tempfile
from pathlib import Path

import torch

from skyrl_gym.rollout import SamplingParams
from skyrl_train import load_config
from skyrl_train.compute import compute
from skyrl_train.learners.base import Example, Objective
from skyrl_train.packing import TokenSequence
from skyrl_train.placement.launcher import LocalLauncher
from skyrl_train.setup.context import open_context
from skyrl_train.setup.engines import Engines, build_memory_sync, build_native_engine
from skyrl_train.setup.learners import build_plain
from skyrl_train.weight_sync import delta
from skyrl_train.weight_sync.files import read_tensors
from skyrl_train.weight_sync.layout import buckets, stored_weights
from skyrl_train.weight_sync.sender import Sender

REPLIES = {"The smallest of 17, 4 and 9 is 4.": 1.0, "It is 17, since that comes first.": -1.0}


def step(context, learner, lr):
    """One step of AdamW on a policy gradient, which reaches every weight."""
    prompt = context.chat.encode(context.chat.render([{"role": "user", "content": "Which is smallest: 17, 4 or 9?"}]))
    examples = []
    for text, advantage in REPLIES.items():
        ids = prompt + context.chat.encode(text)
        targets = range(len(prompt), len(ids))
        examples.append(Example([TokenSequence(ids, list(targets))], torch.full((len(targets),), advantage)))
    learner.forward_backward(examples, Objective("regular", "token_mean", context.config.trainer.algorithm))
    learner.optim_step(lr)


def follow_deltas(held, folder, context, learner):
    """Applies the newest files to `held`. Returns how many numbers changed, if all have the learner's bits."""
    (newest,) = folder.iterdir()
    if not any(newest.glob("delta*")):
        held |= read_tensors(newest, "model")
        return None
    changed = 0
    for name, change in read_tensors(newest, "delta"):
        old, held[name] = held[name], delta.apply(held[name], change, name)
        changed += int((old != held[name]).sum())
    weights = stored_weights(learner.weights(), context.model.config.tie_word_embeddings)
    for bucket in buckets(weights, context.engine_dtype, 0):
        for name, weight in bucket.items():
            if not torch.equal(weight.cpu().view(torch.uint8), held[name].view(torch.uint8)):
                raise SystemExit(f"the deltas do not give the learner's {name}")
    return changed


async def measure(context, method, engine, sync, learner, folder, options):
    """The metrics of the syncs after the first."""
    held, lines = {}, []
    for version in range(options.steps + 1):
        if version:
            await compute(step, context, learner, options.lr)
        lines.append(await sync.publish(version))
        if (await engine.sample([1], SamplingParams(max_tokens=1))).versions != [version]:
            raise SystemExit(f"the engine does not have version {version}")
        if method == "delta" and (changed := follow_deltas(held, folder, context, learner)) is not None:
            share, sent = changed / sum(map(torch.numel, held.values())), lines[-1]["sync/bytes"]
            print(
                f"# step {version}: {share:.2%} changed; an exact delta, {lines[0]['sync/bytes'] / sent:.1f}x smaller"
            )
    return lines[1:]


def run(method, options, scratch):
    lora = [f"trainer.policy.model.lora.rank={options.lora_rank}"] if method == "adapter" else []
    settings = [f"trainer.policy.model.path={options.model}", f"generator.weight_sync_backend={method}", *lora]
    context = open_context(load_config([*settings, "generator.model_dtype=bfloat16", "generator.kv_cache_tokens=64"]))
    with contextlib.ExitStack() as held:
        if method != "memory":
            launcher = held.enter_context(LocalLauncher(context.config))
            engines = held.enter_context(contextlib.closing(Engines(context, launcher)))
        learner = build_plain(context, "policy")
        if method == "memory":
            sync = build_memory_sync(context, learner, engine := build_native_engine(context))
        else:
            engine, sync = engines.engine(), engines.weight_sync(Sender(learner, True), scratch / method)
        return asyncio.run(measure(context, method, engine, sync, learner, scratch / method, options))


def main():
    usual = ["memory", "disk", "ipc" if torch.cuda.is_available() else "broadcast", "adapter", "delta"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--methods", nargs="+", default=usual)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--lora-rank", type=int, default=16)
    options = parser.parse_args()
    print(f"| Method | MB, the most of {options.steps} syncs | Seconds, median |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for method in options.methods:
            lines = run(method, options, Path(scratch))
            gc.collect()  # the learner, before the next one is loaded
            size, seconds = max(line["sync/bytes"] for line in lines), statistics.median(
                line["sync/seconds"] for line in lines
            )
            print(f"| `{method}` | {size / 1e6:.1f} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
