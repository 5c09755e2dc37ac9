"""A model's trained weights and its optimizer's state, as safetensors files with a key for each parameter.

The files hold whole tensors under their names in transformers, so they do not depend on how the model was sharded.
"""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from skyrl_train.checkpoints.versioned import MOVE_AWAY
from skyrl_train.error import CheckpointError
from skyrl_train.models.distributed import ALONE, Ranks

type Shapes = Mapping[str, Sequence[int]]

WEIGHTS_FILE, OPTIMIZER_FILE = "model.safetensors", "optimizer.safetensors"

type Part = Literal["weight", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Part, ...] = ("exp_avg", "exp_avg_sq")


def write_tensors(
    path: Path, shapes: Shapes, tensors: Iterable[Tensor], ranks: Ranks, metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a safetensors file, one tensor at a time.

    Rank 0 writes `tensors` as float32, in the order of `shapes`. Making each may be a collective.
    """
    remaining = iter(tensors)
    with ranks.together(), _drained(remaining):
        if ranks.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(_header(shapes, metadata))
                for (name, shape), tensor in zip(shapes.items(), remaining, strict=True):
                    assert tensor.shape == tuple(shape), f"{name} is {tuple(tensor.shape)}, not {tuple(shape)}"
                    file.write(tensor.detach().to("cpu", torch.float32).contiguous().view(-1).numpy().data)


@contextlib.contextmanager
def _drained(tensors: Iterator[Tensor]) -> Iterator[None]:
    """Uses up the iterator when the block ends.

    So a rank that does not write, or no longer can, still takes its part in making the tensors.
    """
    try:
        yield
    finally:
        for _ in tensors:
            pass


def _header(shapes: Shapes, metadata: Mapping[str, str] | None) -> bytes:
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, shape in shapes.items():
        end = offset + 4 * math.prod(shape)
        entries[name], offset = {"dtype": "F32", "shape": list(shape), "data_offsets": [offset, end]}, end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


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

    def read(self, name: str, part: Part) -> Tensor:
        """Reads a weight or a moment, which is whole at least on rank 0. It may be a collective."""

    def write(self, name: str, part: Part, whole: Tensor) -> None:
        """Copies this rank's share from a tensor that is mapped from the file. It must not be a collective."""

    def restart_optimizer(self, steps: int) -> None:
        """Sets AdamW's count of steps, and zeroes the moments, which are written next unless it is 0."""


def save_training_state(folder: Path, state: TrainingState, ranks: Ranks = ALONE) -> None:
    weights = (state.read(name, "weight") for name in state.shapes)
    write_tensors(folder / WEIGHTS_FILE, state.shapes, weights, ranks, {"frozen": state.frozen})

    def moments() -> Iterator[Tensor]:
        for name in state.shapes if state.steps else ():
            yield from (state.read(name, part) for part in MOMENTS)
            yield torch.tensor(state.steps)

    write_tensors(folder / OPTIMIZER_FILE, _moment_shapes(state.shapes) if state.steps else {}, moments(), ranks)


def load_training_state(
    folder: Path, state: TrainingState, base: str, ranks: Ranks = ALONE, *, optimizer: bool = True
) -> None:
    """Loads a checkpoint's weights and optimizer state into `state`.

    Both files are checked before anything changes. The learning rate and the other settings are not stored.

    `base` is the path of the model, for errors.
    """
    frozen = state.frozen
    with contextlib.ExitStack() as files:
        with ranks.together():
            weights = files.enter_context(_open(folder / WEIGHTS_FILE))
            _check_shapes(folder, weights, state.shapes)
            if (weights.metadata() or {}).get("frozen") != frozen:
                raise CheckpointError(f"the adapter in {folder} was trained on other weights than {base} holds")
            moments = files.enter_context(_open(folder / OPTIMIZER_FILE)) if optimizer else None
            steps = 0 if moments is None else _steps(folder, moments, state.shapes)
        with ranks.together(), torch.no_grad():
            if optimizer:
                state.restart_optimizer(steps)
            for name in state.shapes:
                state.write(name, "weight", weights.get_tensor(name))
                for part in MOMENTS if steps else ():
                    state.write(name, part, moments.get_tensor(f"{name}:{part}"))  # type: ignore[union-attr]


def export_adapter(folder: Path, adapter: Any, state: TrainingState, ranks: Ranks) -> None:
    """Writes the LoRA adapter alone, in peft's format. `adapter` is peft's wrapper, which may be around a skeleton."""
    weights = {f"base_model.model.{name}": state.read(name, "weight").cpu() for name in state.shapes}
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


def _moment_shapes(shapes: Shapes) -> Shapes:
    parts = (*MOMENTS, "step")
    return {f"{name}:{part}": () if part == "step" else shape for name, shape in shapes.items() for part in parts}


def _steps(folder: Path, moments: Any, shapes: Shapes) -> int:
    if not moments.offset_keys():
        return 0
    _check_shapes(folder, moments, _moment_shapes(shapes))
    return int(moments.get_tensor(f"{next(iter(shapes))}:step"))


def _check_shapes(folder: Path, file: Any, shapes: Shapes) -> None:
    stored = {(name, tuple(file.get_slice(name).get_shape())) for name in file.offset_keys()}
    if differing := stored ^ {(name, tuple(shape)) for name, shape in shapes.items()}:
        raise CheckpointError(f"{folder} is of another model than the config's: they differ in {min(differing)[0]}")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path}: {error}. {MOVE_AWAY}") from error
