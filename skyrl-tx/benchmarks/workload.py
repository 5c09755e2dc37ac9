"""Times a server at a URL through whichever SDK is installed, and prints the seconds as JSON."""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

os.environ["TINKER_TELEMETRY"] = "0"

import tinker

RANK, SEQUENCES, LENGTH, PROMPT, REPLY = 32, 8, 128, 32, 32
draw = random.Random(0)


def batch(sequences: int = SEQUENCES, length: int = LENGTH, vocabulary: int = 40_000) -> list[tinker.Datum]:
    rows = [draw.choices(range(3, vocabulary), k=length + 1) for _ in range(sequences)]
    inputs = [{"target_tokens": row[1:], "weights": [1.0] * length} for row in rows]
    return [
        tinker.Datum(model_input=tinker.ModelInput.from_ints(row[:-1]), loss_fn_inputs=each)
        for row, each in zip(rows, inputs, strict=True)
    ]


def settled(client: Any) -> Any:
    """Newer SDKs give a future of a client."""
    return client.result() if hasattr(client, "result") else client


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def together(futures: list[Any]) -> list[Any]:
    return [future.result() for future in futures]


def main(url: str, model: str, tenants: str, repeats: str, *workloads: str) -> None:
    """Each tenant has a key and an adapter of its own, and all send their request at once."""
    services = [tinker.ServiceClient(base_url=url, api_key=f"tml-{at}") for at in range(int(tenants))]
    start = time.perf_counter()
    # tx leaves a tied unembedding alone by default, so both sides are told to.
    trainers = [settled(each.create_lora_training_client(model, rank=RANK, train_unembed=False)) for each in services]
    times, calls, logprobs = {"create": [time.perf_counter() - start]}, range(1 + int(repeats)), []

    def forward_backward() -> None:
        outputs = together([trainer.forward_backward(batch(), "cross_entropy") for trainer in trainers])
        logprobs.extend(outputs[0].loss_fn_outputs[0]["logprobs"].tolist())

    def sample() -> None:
        params = tinker.SamplingParams(max_tokens=REPLY, seed=0, stop=[])
        # New prompts, so that none is cached.
        prompts = [tinker.ModelInput.from_ints(draw.choices(range(100, 40_000), k=PROMPT)) for _ in samplers]
        asked = [sampler.sample(prompt, SEQUENCES, params) for sampler, prompt in zip(samplers, prompts, strict=True)]
        for reply in together(asked):
            assert [len(each.tokens) for each in reply.sequences] == [REPLY] * SEQUENCES

    if "forward_backward" in workloads:
        times["forward_backward"] = [seconds(forward_backward) for _ in calls]
        together([trainer.optim_step(tinker.AdamParams(learning_rate=1e-6)) for trainer in trainers])
    if "sample" in workloads:
        paths = [saved.path for saved in together([each.save_weights_for_sampler("benchmark") for each in trainers])]
        samplers = [settled(each.create_sampling_client(path)) for each, path in zip(trainers, paths, strict=True)]
        times["sample"] = [seconds(sample) for _ in calls]
    print(json.dumps({"seconds": times, "logprobs": logprobs[:LENGTH]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
