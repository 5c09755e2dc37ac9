"""Final scores by learning rate: synchronous, a fixed large staleness without correction, and adaptive.

    python benchmarks/async_sweep.py [--model tiny | smol] [--results FILE]

`tiny` is a two-layer model that learns to repeat the letter that it is given; `smol` is the quickstart. Episodes take
no time, so sampling is as far ahead as it may be. Nothing is timed, and finished runs are not repeated.
"""

import argparse
import itertools
import tempfile
from statistics import fmean

from async_runs import QUICKSTART, Results, print_table, run, tiny_model

from skyrl_gym.envs.base_text_env import BaseTextEnv

LETTERS, REPLY = "bcdfgh", 2
BOUND = "trainer.max_staleness=16"
MODES = {
    "synchronous": [],
    "stale": [BOUND, "trainer.asynchrony.mode=fixed", "trainer.algorithm.off_policy_correction.when_stale=false"],
    "adaptive": [BOUND],
}
DEFAULTS = {
    "tiny": {"rates": [3e-3, 1e-2], "seeds": [0, 1, 2], "steps": 100},
    "smol": {"rates": [2e-5], "seeds": [0], "steps": 40},
}


class Repeat(BaseTextEnv):
    never_blocks = True

    def __init__(self, env_config, extras):
        super().__init__()
        self.letter = extras["letter"]

    @classmethod
    def generate_rows(cls, split, count):
        for at in range(count):
            yield {"prompt": LETTERS[at % len(LETTERS)] * 8, "letter": LETTERS[at % len(LETTERS)]}

    def step(self, action):
        return {"observations": [], "reward": action.count(self.letter) / REPLY, "done": True}


def task(name, folder):
    if name == "smol":
        return [QUICKSTART, "data.val_data=generated:smallest_number:validation:100"]
    return [
        f"trainer.policy.model.path={tiny_model(folder)}",
        f"environment.env_class={__file__}:Repeat",
        f"data.train_data=generated:{__file__}:Repeat:train:600",
        f"data.val_data=generated:{__file__}:Repeat:validation:240",
        f"generator.sampling_params.max_generate_length={REPLY}",
        "generator.eval_sampling_params.temperature=1",  # with six prompts, a greedy score would move in sixths
        "generator.kv_cache_tokens=8192",
        "generator.n_samples_per_prompt=16",
        "trainer.train_batch_size=6",
        "trainer.eval_interval=0",
    ]


def measure(settings):
    lines = run(*settings)
    means = {"gap": "staleness/version_gap", "kl": "staleness/kl", "synchronous_steps": "control/synchronous"}
    figures = {name: fmean(line.get(key, 0) for line in lines) for name, key in means.items()}
    return {"score": lines[-1]["eval/all/avg_score"], **figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=DEFAULTS, default="tiny")
    parser.add_argument("--results", default="outputs/async_sweep.jsonl")
    parser.add_argument("--rates", nargs="+", type=float)
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--modes", nargs="+", default=list(MODES), choices=MODES)
    parser.add_argument("--steps", type=int)
    parser.set_defaults(**DEFAULTS[parser.parse_args().model])
    options = parser.parse_args()
    results, same = Results(options.results), {"model": options.model, "steps": options.steps}
    with tempfile.TemporaryDirectory() as folder:
        shared = [*task(options.model, folder), f"trainer.max_training_steps={options.steps}"]
        for seed, lr, mode in itertools.product(options.seeds, options.rates, options.modes):
            settings = [*shared, f"trainer.seed={seed}", f"trainer.policy.optimizer_config.lr={lr}", *MODES[mode]]
            results.once(lambda settings=settings: measure(settings), **same, seed=seed, lr=lr, mode=mode)
    rows = []
    for lr, mode in itertools.product(options.rates, options.modes):
        runs = results.find(**same, lr=lr, mode=mode)
        score, gap, synchronous = (fmean(each[key] for each in runs) for key in ("score", "gap", "synchronous_steps"))
        each = ", ".join(f"{each['score']:.2f}" for each in runs)
        rows.append([lr, mode, f"{score:.3f}", each, f"{gap:.1f}", f"{synchronous:.0%}" if mode == "adaptive" else ""])
    print_table(["Learning rate", "Mode", "Mean score", "By seed", "Version gap", "Synchronous steps"], rows)


if __name__ == "__main__":
    main()
