"""Saves and loads a model's trained weights and its optimizer's state. Each rank writes and reads only its own shards.

Tensors are stored under their names in transformers, so any number of ranks and any strategy can load them.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, Protocol

import psutil
import torch
from pydantic import BaseModel, NonNegativeInt
from safetensors import SafetensorError
from torch import Tensor

from skyrl_train.checkpoints.shards import File, Shard, StoredShards, into_files, on_host, open_file, write_files
from skyrl_train.checkpoints.versioned import MOVE_AWAY, parse_versioned
from skyrl_train.compute import finished, in_thread
from skyrl_train.error import CheckpointError
from skyrl_train.models.distributed import ALONE, Ranks

logger = logging.getLogger(__name__)

type Shapes = Mapping[str, Sequence[int]]

FORMAT_VERSION = 2
INDEX_FILE = "index.json"
V1_WEIGHTS, V1_OPTIMIZER = "model.safetensors", "optimizer.safetensors"  # whole tensors, and no index
COPY_ROOM = 1.5  # times a copy's size must be free on the host, or no copy is made

type Part = Literal["weight", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Part, ...] = ("exp_avg", "exp_avg_sq")


class TrainingState(Protocol):
    """What a learner must offer to be saved and loaded. Every rank gets the same calls."""

    @property
    def shapes(self) -> Shapes:
        """The shapes of the whole trained parameters. A tied head is left out."""

    @property
    def steps(self) -> int:
        """AdamW's count of steps. At 0 it has no moments."""

    @property
    def frozen(self) -> str:
        """The `frozen_digest` of the weights that are not trained. It may be a collective."""

    def read(self, name: str) -> Tensor:
        """Reads a whole weight. It may be a collective."""

    def shards(self, name: str, part: Part, *, once: bool) -> Sequence[Shard]:
        """This rank's live shards of a weight or a moment. With `once`, no other rank gives the same numbers."""

    def restart_optimizer(self, steps: int) -> None:
        """Sets AdamW's count of steps, and zeroes the moments, which are written next unless it is 0."""


class _Index(BaseModel):
    """What a model's folder holds beside its shards."""

    format_version: int = FORMAT_VERSION
    steps: NonNegativeInt
    frozen: str | None
    shapes: dict[str, tuple[int, ...]]


def save_training_state(
    folder: Path, state: TrainingState, ranks: Ranks = ALONE, *, background: bool = False
) -> Future[None]:
    """Writes this rank's shards. The future is done once they are on the disk.

    In the `background` it copies them to host memory and returns, and the future tells of this rank's failure alone.
    """
    shapes = {name: tuple(shape) for name, shape in state.shapes.items()}
    index = _Index(steps=state.steps, frozen=state.frozen, shapes=shapes)
    keys = _keys(shapes, index.steps)
    files = into_files({key: state.shards(*keys[key], once=True) for key in keys})

    def write(files: list[File]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if ranks.rank == 0:
            (folder / INDEX_FILE).write_text(index.model_dump_json(), encoding="utf-8")
        write_files(folder, ranks.rank, files)

    if background and not ranks.most(not _has_room_for(files))[0]:
        return in_thread(write, [*map(on_host, files)])
    with ranks.together():
        write(files)
    return finished()


def _has_room_for(files: Sequence[File]) -> bool:
    size = sum(shard.values.nbytes for file in files for shard in file.values())
    size *= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not (fits := COPY_ROOM * size <= psutil.virtual_memory().available):
        logger.warning("the host has no room for a checkpoint's copy of %.3g GB, so training waits for it", size / 1e9)
    return fits


def load_training_state(
    folder: Path, state: TrainingState, base: str, ranks: Ranks = ALONE, *, optimizer: bool = True
) -> None:
    """Loads a checkpoint's weights and optimizer state into `state`.

    The files are checked before anything changes. The learning rate and the other settings are not stored.

    `base` is the path of the model, for errors.
    """
    frozen = state.frozen
    with ranks.together():
        index = _index_of_v1(folder, optimizer) if (folder / V1_WEIGHTS).exists() else _read_index(folder)
        if differing := index.shapes.items() ^ {(name, tuple(shape)) for name, shape in state.shapes.items()}:
            raise CheckpointError(f"{folder} is of another model than the config's: they differ in {min(differing)[0]}")
        if index.frozen != frozen:
            raise CheckpointError(f"the adapter in {folder} was trained on other weights than {base} holds")
        keys, stored = _keys(index.shapes, index.steps if optimizer else 0), StoredShards(folder)
        stored.check_whole({key: index.shapes[name] for key, (name, _) in keys.items()})
    with ranks.together(), torch.no_grad():
        if optimizer:
            state.restart_optimizer(index.steps)
        stored.read_into({key: state.shards(*keys[key], once=False) for key in keys})


def _keys(shapes: Shapes, steps: int) -> dict[str, tuple[str, Part]]:
    """What is stored under each key."""
    weights: dict[str, tuple[str, Part]] = {name: (name, "weight") for name in shapes}
    return weights | {f"{name}:{part}": (name, part) for name in shapes for part in MOMENTS if steps}


def _read_index(folder: Path) -> _Index:
    try:
        return parse_versioned(_Index, (folder / INDEX_FILE).read_bytes(), str(folder / INDEX_FILE))
    except OSError as error:
        raise CheckpointError(f"cannot read {folder / INDEX_FILE}: {error.strerror}. {MOVE_AWAY}") from error


def _index_of_v1(folder: Path, optimizer: bool) -> _Index:
    with open_file(folder / V1_WEIGHTS) as weights:
        shapes = {name: tuple(weights.get_slice(name).get_shape()) for name in weights.offset_keys()}
        index = _Index(format_version=1, steps=0, frozen=(weights.metadata() or {}).get("frozen"), shapes=shapes)
    if optimizer:
        with open_file(folder / V1_OPTIMIZER) as moments:
            counts = (int(moments.get_tensor(key)) for key in moments.offset_keys() if key.endswith(":step"))
            index.steps = next(counts, 0)
    return index


def export_adapter(folder: Path, adapter: Any, state: TrainingState, ranks: Ranks) -> None:
    """Writes the LoRA adapter alone, in peft's format. `adapter` is peft's wrapper, which may be around a skeleton."""
    weights = {f"base_model.model.{name}": state.read(name).cpu() for name in state.shapes}
    with ranks.together(), as_os_error():
        if ranks.rank == 0:
            adapter.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)


def frozen_digest(weights: Iterable[Tensor]) -> str:
    """A digest that identifies the weights which a checkpoint leaves out.

    It takes a few hundred numbers from each. Any fine-tuning moves some of them.
    """
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.flatten()[:: weight.numel() // 256 | 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


@contextlib.contextmanager
def as_os_error() -> Iterator[None]:
    """Turns safetensors' errors into `OSError`, since it reports a full disk as an error of its own."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from error
