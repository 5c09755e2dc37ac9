"""How time and memory grow: with ten times the batch, and with an episode of 8,000 tokens."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from compare_trl import summarise, take_turns
from workloads import DATA, WORKLOADS, HashEnv, hash_reward

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput

TURNS, QUESTIONS_A_TURN, EPISODE_TOKENS = 7, 21, 8000  # one more would fill the context, and carry no loss


class LongEnv(HashEnv):
    """The run's fourth episode gets a page of GSM8K's questions each turn. The others end at once."""

    episodes = itertools.count(1)

    def init(self, prompt: Any) -> Any:
        self.max_turns = TURNS if next(self.episodes) == 4 else 1
        return super().init(prompt)

    def step(self, action: str) -> BaseTextEnvStepOutput:
        self.turns += 1
        lines = (DATA / "train.jsonl").read_text().splitlines()[self.turns * QUESTIONS_A_TURN :][:QUESTIONS_A_TURN]
        page = {"role": "user", "content": "\n".join(json.loads(line)["question"] for line in lines)}
        done = self.turns == self.max_turns
        return {"observations": [] if done else [page], "reward": hash_reward(action), "done": done, "metadata": {}}


def tenfold(workload: str) -> None:
    one, ten = (summarise([take_turns(name, 2, 0, {"ours": []})["ours"]]) for name in (workload, f"{workload} x10"))
    print(f"\n| {workload} | the batch | ten times it | ratio |\n|---|---|---|---|")
    for figure in one:
        print(f"| {figure} | {one[figure]:.1f} | {ten[figure]:.1f} | {ten[figure] / one[figure]:.2f} |")


def long_episode(folder: Path, model: str) -> dict[str, Any]:
    """The `rl` command at its defaults, on a group of two. Only the second step has the optimizer's state in memory."""
    (folder / "prompt.jsonl").write_text(json.dumps({"prompt": "Ask me for some problems."}))
    settings = [
        f"data.train_data={folder / 'prompt.jsonl'}",
        f"environment.env_class={__file__}:LongEnv",
        f"trainer.policy.model.path={model}",
        f"trainer.output_dir={folder / 'run'}",
        "trainer.train_batch_size=1",
        "trainer.max_training_steps=2",
        "trainer.device=cpu",
        "generator.n_samples_per_prompt=2",
        "generator.sampling_params.max_generate_length=16",
    ]
    subprocess.run([sys.executable, "-m", "skyrl_train", "rl", *settings], check=True, cwd=Path(__file__).parent)
    return json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*WORKLOADS, "episode", "hybrid-episode"])
    for part in parser.parse_args().parts:
        if part in WORKLOADS:
            tenfold(part)
            continue
        with tempfile.TemporaryDirectory() as folder:
            line = long_episode(Path(folder), WORKLOADS["long" if part == "episode" else "hybrid"].model(Path(folder)))
        if (tokens := line["tokens/computed"]) < EPISODE_TOKENS:
            sys.exit(f"the episode had only {tokens:.0f} tokens")
        seconds, peak, gap = (line[key] for key in ("timing/step", "perf/peak_memory_gb", "policy/logprob_gap"))
        print(f"An episode of {tokens:.0f} tokens: {seconds:.0f} s, {peak:.1f} GB, a logprob gap of {gap:.0e}")


if __name__ == "__main__":
    main()
