"""A few GRPO steps by one trainer, in a process of its own: `sides.py ours|trl WORKLOAD STEPS SEED [KEY=VALUE]...`.

After each step it prints `STEP_DONE` and waits for a line of input, or for the input's end, so sides can take turns.
No token ends a reply, so that both sides sample and train on the same number of tokens.
"""

import json
import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from workloads import GROUP_SIZE, LEARNING_RATE, TENFOLD, UNSPLIT, WORKLOADS, Workload, hash_reward

from skyrl_train.compute import tune_allocator

type Step = dict[str, Any]  # seconds in all, seconds sampling, tokens sampled; for ours, its parts and its limit too

STEP_DONE = "a step is done"
peaks_gb: list[float] = []  # up to each step's end. Ours saves the model after the last, and TRL is told not to.


def wait_for_turn(*unused: Any) -> None:
    peaks_gb.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9)
    print(STEP_DONE, flush=True)
    sys.stdin.readline()


def ours(workload: Workload, steps: int, seed: int, folder: Path, settings: list[str]) -> list[Step]:
    from stopwatch import Stopwatch, flops_a_second

    from skyrl_train import load_config, train
    from skyrl_train.inference_engines.native.engine import NativeEngine
    from skyrl_train.models.cost import Cost
    from skyrl_train.models.loading import skeleton
    from skyrl_train.models.source import open_model

    model = workload.model(folder)
    config = [
        *([f"trainer.vision.processor_kwargs={json.dumps(UNSPLIT)}"] if workload.pictures else []),
        "environment.env_class=workloads:HashEnv",
        f"trainer.policy.model.path={model}",
        f"trainer.policy.optimizer_config.lr={LEARNING_RATE}",
        f"trainer.output_dir={folder / 'run'}",
        f"trainer.seed={seed}",
        f"trainer.train_batch_size={workload.questions}",
        f"trainer.max_training_steps={steps}",
        "trainer.device=cpu",
        f"generator.n_samples_per_prompt={GROUP_SIZE}",
        f"generator.sampling_params.max_generate_length={workload.max_tokens}",
    ]
    sample = NativeEngine.sample

    async def to_the_limit(engine: NativeEngine, prompt_ids: Any, params: Any) -> Any:
        return await sample(engine, prompt_ids, replace(params, stop_token_ids=()))

    with (watch := Stopwatch()).running(), mock.patch.object(NativeEngine, "sample", to_the_limit):
        rows = workload.rows(steps)
        lines = train(load_config([*config, *settings]), dataset=rows, callbacks=[wait_for_turn]).metrics
    rate, cost = flops_a_second(), Cost.of(skeleton(open_model(model).config))
    return [
        {
            "seconds": line["timing/step"],
            "sampling": line["timing/generate"],
            "tokens": line["tokens/sampled"],
            "parts": {**parts, "the loop": line["timing/step"] - parts.total()},
            # The engine computes each distinct token once. Sampling is one pass over those, and the gradient three.
            "limit": 4 * cost.forward(line["tokens/engine"], line["tokens/sampled"]) / rate,
            "gflops": rate / 1e9,
        }
        for line, parts in zip(lines, watch.steps[1:], strict=False)
    ]


def trl(workload: Workload, steps: int, seed: int, folder: Path, settings: list[str]) -> list[Step]:
    from datasets import Dataset
    from transformers import AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    timed: list[Step] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            timed.append({"seconds": -time.perf_counter()})

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            timed[-1]["seconds"] += time.perf_counter()
            wait_for_turn()

    class TimedTrainer(GRPOTrainer):
        def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = super()._generate_single_turn(*args, **kwargs)
            timed[-1] |= {"sampling": time.perf_counter() - started, "tokens": sum(map(len, result[0]))}
            return result

    options = {"per_device_train_batch_size": 4} | {k: json.loads(v) for k, v in (s.split("=", 1) for s in settings)}
    config = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        beta=0.0,
        temperature=1.0,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.max_tokens,
        generation_kwargs={"min_new_tokens": workload.max_tokens},
        gradient_accumulation_steps=workload.questions * GROUP_SIZE // options["per_device_train_batch_size"],
        max_steps=steps,
        seed=seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = TimedTrainer(
        workload.model(folder),
        lambda completions, **unused: [hash_reward(completion[-1]["content"]) for completion in completions],
        config,
        train_dataset=Dataset.from_list(workload.rows(steps)),
        processing_class=(
            AutoProcessor.from_pretrained(workload.model(folder), padding_side="left", **UNSPLIT)
            if workload.pictures
            else None
        ),
        callbacks=[Clock()],
    )
    if workload.pictures:
        assert not trainer.processing_class.image_processor.do_image_splitting
        for part in (trainer.model.model.vision_model, trainer.model.model.connector):
            part.requires_grad_(False)
    trainer.train()
    return timed


if __name__ == "__main__":
    tune_allocator()  # for both sides
    side, name, steps, seed, *settings = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        workload = (WORKLOADS | TENFOLD)[name]
        timed = {"ours": ours, "trl": trl}[side](workload, int(steps), int(seed), Path(folder), settings)
    print(json.dumps({"steps": timed, "peak_gb": peaks_gb[-1]}))
