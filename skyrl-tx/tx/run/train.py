"""`tx train`: supervised training of one adapter, with the server's learner."""

import dataclasses
import hashlib
import json
import logging
import math
import os
import time
from pathlib import Path

import filelock
import numpy as np

from tx.checkpoints.peft_files import peft_files
from tx.checkpoints.state_file import STATE_FILE, decode_state, encode_state
from tx.error import TxError
from tx.models.adapter import LoraConfig, new_adapter
from tx.models.architecture import Architecture, open_model
from tx.models.devices import configure_jax
from tx.models.loading import load_model
from tx.run.examples import Arrays, read_examples
from tx.settings import ComputeSettings, TrainSettings
from tx.training.job import Job
from tx.training.learner import Learner
from tx.training.optimizer import adamw_step
from tx.training.state import AdamParams, TrainingState

logger = logging.getLogger(__name__)


def train(settings: TrainSettings) -> None:
    folder, architecture = settings.output_dir, open_model(settings.model)
    state, examples = _first_state(settings, architecture), read_examples(settings, architecture)
    state = _on_course(state, examples, settings)
    last = math.ceil(len(examples) / settings.batch_size) * settings.epochs
    if state.steps >= (last := min(last, settings.max_training_steps or last)):
        raise TxError(f"the checkpoint is at step {state.steps} already; raise --epochs or --max-training-steps")
    compute = ComputeSettings.model_validate(
        {"tensor_parallel_size": settings.tp_size, "gradient_checkpointing": settings.gradient_checkpointing}
    )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise TxError(f"another run is using {folder}") from error
    with lock:
        configure_jax(folder / "compiled")
        learner = Learner(load_model(architecture, compute), compute)
        metrics = folder / "metrics.jsonl"
        if metrics.exists():  # the steps after the checkpoint are about to be taken again
            lines = [line for line in metrics.read_text().splitlines(keepends=True) if line.endswith("\n")]
            _replace(metrics, "".join(line for line in lines if json.loads(line)["step"] <= state.steps).encode())
        try:
            while state.steps < last:
                state, figures = _step(learner, state, _batch(examples, state.steps, settings), settings)
                logger.info("step %d of %d: loss %.4f", state.steps, last, figures["loss"])
                with metrics.open("a") as file:
                    print(json.dumps({"step": state.steps, **figures}), file=file)
                if state.steps % settings.ckpt_interval == 0:
                    _save(state, architecture, settings)
        finally:
            _save(state, architecture, settings)
            logger.info("saved step %d in %s", state.steps, folder)


def _first_state(settings: TrainSettings, architecture: Architecture) -> TrainingState:
    fresh = new_adapter(architecture, LoraConfig(rank=settings.lora_rank), settings.seed)
    source, own = settings.load_checkpoint_path, settings.output_dir / STATE_FILE
    source = source / STATE_FILE if source is not None and source.is_dir() else source
    if (own.exists() or own.with_name("adapter_config.json").exists()) and (
        not source or source.resolve() != own.resolve()
    ):
        raise TxError(
            f"{own.parent} holds a run; go on with --load-checkpoint-path {own.parent}, or use another folder"
        )
    if source is None:
        return TrainingState(fresh)
    state = decode_state(source.read_bytes(), str(source))
    shapes = [{name: tensor.shape for name, tensor in each.tensors.items()} for each in (fresh, state.adapter)]
    if shapes[0] != shapes[1]:
        raise TxError(f"{source} does not fit this model and --lora-rank; its rank is {state.adapter.config.rank}")
    return state


def _on_course(state: TrainingState, examples: list[Arrays], settings: TrainSettings) -> TrainingState:
    """Returns the state to train from: the checkpoint's if its batches were the same, else only its weights.

    A checkpoint's step number means nothing for other batches.
    """
    digest = hashlib.sha256(f"{settings.seed} {settings.batch_size}".encode())
    for tokens, weights in examples:
        digest.update(len(tokens).to_bytes(8) + tokens.tobytes() + weights.tobytes())
    if state.course == digest.hexdigest():
        return state
    if (settings.output_dir / STATE_FILE).exists():
        raise TxError(f"{settings.output_dir} had other examples, --seed or --batch-size; use another --output-dir")
    if settings.load_checkpoint_path is not None:
        logger.info("the checkpoint had other batches, so its weights begin a new run at step 0")
    return TrainingState(state.adapter, course=digest.hexdigest())


def _batch(examples: list[Arrays], step: int, settings: TrainSettings) -> list[Arrays]:
    epoch, at = divmod(step, math.ceil(len(examples) / settings.batch_size))
    order = np.random.default_rng([settings.seed, epoch]).permutation(len(examples))
    return [examples[each] for each in order[at * settings.batch_size : (at + 1) * settings.batch_size]]


def _step(
    learner: Learner, state: TrainingState, batch: list[Arrays], settings: TrainSettings
) -> tuple[TrainingState, dict[str, float]]:
    start, weights = time.monotonic(), np.concatenate([each[1:] for _, each in batch])[:, None]
    data = {
        "lengths": np.array([len(tokens) - 1 for tokens, _ in batch]),
        "tokens": np.concatenate([tokens[:-1] for tokens, _ in batch]),
        "target_tokens": np.concatenate([tokens[1:] for tokens, _ in batch])[:, None],
        "weights": weights / np.abs(weights).sum(),
    }
    job = Job(state.adapter, data, "cross_entropy", {}, backward=True)
    while not job.finished:
        learner.step([job])
    if job.error is not None:
        raise job.error
    params = AdamParams(learning_rate=settings.learning_rate)
    state, norm = adamw_step(dataclasses.replace(state, gradient=job.gradient), params)
    return state, {"loss": job.total, "grad_norm": norm, "tokens": len(weights), "seconds": time.monotonic() - start}


def _save(state: TrainingState, architecture: Architecture, settings: TrainSettings) -> None:
    files = {STATE_FILE: encode_state(state), **peft_files(state.adapter, architecture, settings.model)}
    for name, data in files.items():
        _replace(settings.output_dir / name, data)


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
