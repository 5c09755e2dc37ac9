"""The two workloads of a GRPO step. Rewards are a hash of the reply, so no group is uniform and no work is skipped."""

import json
import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, LEARNING_RATE = 8, 1e-6
DATA = Path(os.environ.get("SKYRL_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")) / "gsm8k"


@dataclass(frozen=True)
class Workload:
    questions: int
    worked_examples: int  # before each question, and its own
    max_tokens: int

    def prompts(self) -> list[list[dict[str, str]]]:
        test, train = (
            [json.loads(line) for line in (DATA / f"{split}.jsonl").read_text().splitlines()]
            for split in ("test", "train")
        )
        prompts = []
        for index, problem in enumerate(test[: self.questions]):
            messages = []
            for example in train[index * self.worked_examples : (index + 1) * self.worked_examples]:
                messages += [
                    {"role": "user", "content": example["question"]},
                    {"role": "assistant", "content": example["answer"]},
                ]
            prompts.append([*messages, {"role": "user", "content": problem["question"]}])
        return prompts


WORKLOADS = {"short": Workload(4, 0, 128), "long": Workload(2, 4, 32)}
TENFOLD = {f"{name} x10": replace(each, questions=10 * each.questions) for name, each in WORKLOADS.items()}


def hash_reward(reply: str) -> float:
    return zlib.crc32(reply.encode()) / 2**32


class HashEnv(BaseTextEnv):
    def __init__(self, **unused: Any) -> None:
        super().__init__()

    def step(self, action: str) -> BaseTextEnvStepOutput:
        return {"observations": [], "reward": hash_reward(action), "done": True, "metadata": {}}
