"""Runs the cookbook's on-policy distillation from SmolLM2-360M into 135M on one server, and prints the KL's change."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from servers import MODEL, ours, serving
from workload import tinker

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEY = "tml-distillation"
SETTINGS = dict(groups_per_batch=4, group_size=4, max_tokens=12, lora_rank=8, learning_rate=3e-4, max_steps=10)
TRAINED = [f"What is {11 + 7 * at} + {3 + at}?" for at in range(40)]
UNSEEN = [f"What is {13 + 31 * at} + {27 + 3 * at}?" for at in range(6)]


def distil(url: str, folder: Path) -> str:
    """Runs the recipe, and returns the path of the student's last checkpoint."""
    data = folder / "zwhe99" / "DeepMath-103K"  # `datasets` reads a folder of the name that the recipe asks for
    data.mkdir(parents=True)
    (data / "train.jsonl").write_text("".join(json.dumps({"question": each}) + "\n" for each in TRAINED))
    settings = SETTINGS | dict(model_name=MODEL, teacher_model=TEACHER, renderer_name="qwen3_instruct")
    settings |= dict(base_url=url, log_path=folder / "log", eval_every=0)
    command = [sys.executable, "-m", "tinker_cookbook.recipes.distillation.on_policy_distillation"]
    command += [f"{name}={value}" for name, value in settings.items()]
    with socket.socket() as closed:  # a proxy on which nothing listens, for the cookbook's request for a price list
        closed.bind(("127.0.0.1", 0))
        env = {"https_proxy": f"http://127.0.0.1:{closed.getsockname()[1]}", "TINKER_API_KEY": KEY}
        env |= {"no_proxy": "127.0.0.1,huggingface.co,hf.co", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        subprocess.run(command, env=os.environ | env, cwd=folder, stdout=sys.stderr, check=True)
    return json.loads((folder / "log" / "checkpoints.jsonl").read_text().splitlines()[-1])["sampler_path"]


def kls(student: Any, teacher: Any, question: str) -> list[float]:
    """Returns a token's mean KL along each of the student's replies, summed over its 256 likeliest tokens."""
    prompt = student.get_tokenizer().encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
    params, found = tinker.SamplingParams(max_tokens=SETTINGS["max_tokens"], seed=0), []
    for reply in student.sample(tinker.ModelInput.from_ints(prompt), 4, params).result().sequences:
        whole = (tinker.ModelInput.from_ints(prompt + reply.tokens), 1, tinker.SamplingParams(max_tokens=1))
        top = np.array(student.sample(*whole, topk_prompt_logprobs=256).result().topk_prompt_logprobs[1:])
        targets = tinker.TensorData.from_numpy(top[..., 0].astype(np.int64))
        theirs = teacher.sample(*whole, target_prompt_logprobs=targets).result().target_prompt_logprobs.to_numpy()
        found.append((np.exp(top[..., 1]) * (top[..., 1] - theirs)).sum(1)[len(prompt) - 1 :].mean())
    return found


def main() -> None:
    with serving(lambda *place: [*ours(*place), "--base-model", TEACHER]) as (url, _):
        with tempfile.TemporaryDirectory() as folder:
            path = distil(url, Path(folder))
        client = tinker.ServiceClient(base_url=url, api_key=KEY)
        teacher = client.create_sampling_client(base_model=TEACHER).result()
        for name, weights in (("before", None), ("after", path)):
            student = client.create_sampling_client(weights, base_model=MODEL).result()
            found = [kl for question in UNSEEN for kl in kls(student, teacher, question)]
            print(f"KL {name}: {np.mean(found):.3f} ± {np.std(found, ddof=1) / len(found) ** 0.5:.3f}")


if __name__ == "__main__":
    main()
