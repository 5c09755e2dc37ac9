"""The workloads of a GRPO step. Rewards are a hash of the reply, so no group is uniform and no work is skipped."""

import json
import os
import random
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # pragma: allowlist secret
UNSPLIT = {"do_image_splitting": False}
HYBRID = {  # three gated delta layers to each attention layer
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 24},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "tie_word_embeddings": True},
    **{"linear_num_key_heads": 9, "linear_num_value_heads": 9, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
}
GROUP_SIZE, LEARNING_RATE = 8, 1e-6
DATA = Path(os.environ.get("SKYRL_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")) / "gsm8k"


@dataclass(frozen=True)
class Workload:
    questions: int
    worked_examples: int  # before each question, and its own
    max_tokens: int
    hybrid: bool = False
    pictures: bool = False

    def model(self, folder: Path) -> str:
        """SmolLM2, or a random Qwen3.5 of about its size and with its tokenizer, which is written under `folder`."""
        if self.pictures:
            return SEEING_MODEL
        if not self.hybrid:
            return MODEL
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **HYBRID, **ids))
        for part in (model, tokenizer):
            part.save_pretrained(folder / "hybrid")
        return str(folder / "hybrid")

    def rows(self, steps: int) -> list[dict[str, Any]]:
        """Each step has pictures of its own, since ours would keep those of the step before."""
        if not self.pictures:
            return [{"prompt": prompt} for prompt in self.prompts()]
        from PIL import Image

        question = [{"role": "user", "content": "Describe this picture."}]
        noise = (random.Random(at).randbytes(8 * 8 * 3) for at in range(steps * self.questions))
        return [{"prompt": question, "image": Image.frombytes("RGB", (8, 8), one).resize((512, 512))} for one in noise]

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


WORKLOADS = {"short": Workload(4, 0, 128), "long": Workload(2, 4, 32), "hybrid": Workload(2, 4, 32, hybrid=True)}
WORKLOADS["pictures"] = Workload(4, 0, 16, pictures=True)
TENFOLD = {f"{name} x10": replace(each, questions=10 * each.questions) for name, each in WORKLOADS.items()}


def hash_reward(reply: str) -> float:
    return zlib.crc32(reply.encode()) / 2**32


class HashEnv(BaseTextEnv):
    def __init__(self, **unused: Any) -> None:
        super().__init__()

    def step(self, action: str) -> BaseTextEnvStepOutput:
        return {"observations": [], "reward": hash_reward(action), "done": True, "metadata": {}}
