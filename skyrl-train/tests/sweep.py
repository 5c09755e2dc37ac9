"""Takes a GRPO step on a tiny model of every type in transformers' causal-LM mapping, beside stock transformers.

    python tests/sweep.py [--write] [TYPE...]

With `--write` it writes the table in docs/models.md. It fails if any type is wrong without an error.
"""

import argparse
import asyncio
import collections
import multiprocessing
import re
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import families
import tiny
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from skyrl_gym.rollout import SamplingParams
from skyrl_train.config import AlgorithmConfig
from skyrl_train.config.trainer import OptimizerConfig
from skyrl_train.error import Error, first_line
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.learners.base import Example, Execution, Objective
from skyrl_train.learners.torch_learner import TorchLearner
from skyrl_train.models.loading import load_policy
from skyrl_train.models.source import open_model
from skyrl_train.packing import TokenSequence

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
CPU, TOLERANCE = torch.device("cpu"), 5e-4
PROMPTS = [[*range(3, 33)], [*range(40, 18, -1)]]
REPLY_LENGTHS, ADVANTAGES = (9, 3, 6, 1), (1.2, -0.9, 0.4, -0.7)


@dataclass(frozen=True)
class Outcome:
    verdict: str  # exact, WRONG, refused, raised or unbuilt
    learner: str = ""
    sampler: str = ""
    shared: bool = False  # whether the learner computed each prompt once
    note: str = ""


def grpo_step(folder):
    """Samples two groups, takes their gradient, and compares all with stock transformers on each sequence alone."""
    source = open_model(folder)
    learner = TorchLearner(load_policy(folder, CPU), OptimizerConfig(), Execution(checks=True))
    engine = NativeEngine(source.config, source.tokenizer.decode, kv_tokens=10**5, device=CPU)
    asked = [(prompt, length) for prompt in PROMPTS for length in REPLY_LENGTHS]

    async def sample():
        await engine.update_weights(learner.weights(), 0)
        params = [SamplingParams(max_tokens=length, seed=seed) for seed, (_, length) in enumerate(asked)]
        return await asyncio.gather(*map(engine.sample, (prompt for prompt, _ in asked), params))

    samples = asyncio.run(sample())
    paths = [TokenSequence(p + s.ids, range(len(p), len(p) + n)) for (p, n), s in zip(asked, samples, strict=True)]
    advantages = [torch.full((len(path.targets),), each) for path, each in zip(paths, ADVANTAGES * 2, strict=True)]
    examples = [Example([path], each) for path, each in zip(paths, advantages, strict=True)]
    result = learner.forward_backward(examples, Objective("regular", "token_mean", AlgorithmConfig()))

    stock = families.stock(folder)
    expected = torch.cat([tiny.stock_logprobs(stock, path.ids, path.targets) for path in paths])
    (-expected * torch.cat(advantages)).mean().backward()
    ours, theirs = (
        torch.cat(
            [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for _, p in sorted(model.named_parameters())]
        )
        for model in (learner.model, stock)
    )
    errors = {
        "sampler": (torch.tensor([each for s in samples for each in s.logprobs]) - expected).abs().max(),
        "learner": (torch.cat(result.scores) - expected).abs().max(),
        "gradient": (ours - theirs).norm() / theirs.norm(),
        "norm": abs(learner.optim_step(1e-3) / theirs.norm() - 1),
    }
    wrong = ", ".join(f"{name} {error:.1e}" for name, error in errors.items() if not error < TOLERANCE)
    shared = result.computed <= sum(map(len, PROMPTS)) + len(PROMPTS) * sum(REPLY_LENGTHS)
    note = wrong or f"{learner.way} | {engine.decoding}"
    return Outcome("WRONG" if wrong else "exact", learner.way.name, engine.decoding.name, shared, note)


def outcome_of(model_type):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            tiny.stock_logprobs(families.stock(families.save(folder, model_type)), PROMPTS[0], [1]).sum().backward()
        except Exception as error:
            return Outcome("unbuilt", note=first_line(error))
        try:
            return grpo_step(folder)
        except Exception as error:
            return Outcome("refused" if isinstance(error, Error) else "raised", note=first_line(error))


def table(outcomes):
    rows = collections.defaultdict(list)
    for model_type, each in outcomes.items():
        failed = {"refused": "Refused", "raised": "Stops with an error", "unbuilt": "Not tried: no tiny model"}
        rows[(each.learner, each.sampler) if each.verdict == "exact" else (failed[each.verdict], "")].append(model_type)
    exact = [each for each in outcomes.values() if each.verdict == "exact"]
    lines = [
        f"Of the {len(outcomes)} types in transformers {transformers.__version__}, {len(exact)} match it in logprobs "
        f"and gradient, and {sum(each.shared for each in exact)} of those compute a prompt once.",
        "",
        "| Learner | Sampler | Model types |",
        "|---|---|---|",
    ]
    for key in sorted(rows, key=lambda key: (not key[1], key)):
        lines.append(f"| {' | '.join(key)} | {', '.join(f'`{name}`' for name in rows[key])} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    options, outcomes = parser.parse_args(), {}
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=25) as pool:
        for name, each in zip(options.types, pool.imap(outcome_of, options.types), strict=True):
            outcomes[name] = each
            print(f"{name:26} {each.verdict:8} {each.note}", flush=True)
    if wrong := [name for name, each in outcomes.items() if each.verdict == "WRONG"]:
        sys.exit(f"wrong without an error: {', '.join(wrong)}")
    print(table(outcomes).partition("\n")[0])
    if options.write:
        marked = r"(?s)(?<=<!-- sweep -->\n).*(?=\n<!-- /sweep -->)"
        PAGE.write_text(re.sub(marked, lambda _: table(outcomes), PAGE.read_text()))


if __name__ == "__main__":
    main()
