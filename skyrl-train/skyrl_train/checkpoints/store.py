"""Writes, lists and finds checkpoints. Each is whole or absent."""

import contextlib
import datetime
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from skyrl_train import storage
from skyrl_train.checkpoints.versioned import parse_versioned
from skyrl_train.compute import in_thread
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.schema import from_mapping
from skyrl_train.config.trees import merge, plain
from skyrl_train.error import CheckpointError

if TYPE_CHECKING:
    from skyrl_train.checkpoints.remote import Uploads

FORMAT_VERSION = 2
STATE_FILE = "state.json"
TINKER_FILE = "tinker.json"  # in the place of a model's weights, when a server has them
LEAST_SECONDS, LEAST_BYTES_A_SECOND = 3600.0, 2e6  # a write that is slower counts as stuck

type Writes = Sequence[Future[None]]  # that may still be going on


class RunState(BaseModel):
    """All of a checkpoint but its tensors. No random generator is stored, since every seed derives from these."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    command: str  # that made the run
    settings: dict[str, Any]  # its config, without secrets
    fingerprint: str  # of the training rows
    step: int = 0
    epoch: int = 0
    offset: int = 0  # rows of this epoch that are done with
    started_from: str | None = None  # the `resume_path` that the run began at
    date: datetime.date | None = None  # that the chat template is told
    code: dict[str, str] = {}  # digests of the user's code, by file


def read_state(checkpoint: Path) -> RunState:
    try:
        return parse_state((checkpoint / STATE_FILE).read_bytes(), str(checkpoint))
    except OSError as error:
        raise CheckpointError(f"{checkpoint} is not a checkpoint: {STATE_FILE}: {error.strerror}") from error


def parse_state(data: bytes, checkpoint: str) -> RunState:
    return parse_versioned(RunState, data, f"{checkpoint}/{STATE_FILE}")


class Checkpoints:
    """Saves and lists the checkpoints in one folder.

    A checkpoint gets its name only once it is whole, so the names are the index and there is no "latest" marker.
    """

    def __init__(self, folder: Path, keep: int = -1, size: int = 0, uploads: "Uploads | None" = None) -> None:
        """`size` is a checkpoint's, in bytes."""
        self.folder, self._keep, self._size, self.uploads = folder, keep, size, uploads
        self._pending: Future[None] | None = None

    def all(self) -> list[Path]:
        """The checkpoints' folders, oldest first."""
        found = [path for path in self.folder.glob("global_step_*") if re.fullmatch(r"global_step_\d+", path.name)]
        return sorted(found, key=step_of)

    def save(self, state: RunState, write: Callable[[Path], Writes | None], *, prune: bool = True) -> None:
        """Saves what `write` puts in a folder. If it leaves writes going on, so does this: see `wait`."""
        self.wait()
        if self.uploads is not None:
            self.uploads.wait()
        storage.remove_leftovers(self.folder)
        self._make_room()
        checkpoint = self.folder / f"global_step_{state.step}"
        with contextlib.ExitStack() as writing:
            partial = writing.enter_context(storage.write_folder(checkpoint))
            state = state.model_copy(update={"format_version": FORMAT_VERSION})  # it may have been read from an older
            (partial / STATE_FILE).write_text(state.model_dump_json(indent=2), encoding="utf-8")
            writes = write(partial) or ()
            self._pending = in_thread(self._commit, checkpoint, writing.pop_all(), writes, prune)
        if all(each.done() for each in writes):
            self.wait()

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def wait(self) -> None:
        """Waits until the last checkpoint is whole. If it failed, this raises the cause, once."""
        pending, self._pending, seconds = self._pending, None, LEAST_SECONDS + self._size / LEAST_BYTES_A_SECOND
        if pending is not None:
            if not wait([pending], seconds).done:
                raise CheckpointError(f"a checkpoint in {self.folder} is not written after {seconds:.0f} s")
            pending.result()

    def _commit(self, checkpoint: Path, writing: contextlib.ExitStack, writes: Writes, prune: bool) -> None:
        with writing:
            wait(writes)  # for all, so that none writes in a folder that is being removed
            for each in writes:
                each.result()
        if prune and self._keep > 0:
            for old in self.all()[: -self._keep]:
                storage.remove_folder(old)
        if self.uploads is not None:
            self.uploads.start(step_of(checkpoint), checkpoint, prune=prune)

    def check_room(self) -> None:
        if (free := storage.free_bytes(self.folder)) < self._size:
            raise CheckpointError(
                f"a checkpoint takes {self._size / 1e9:.3g} GB, and {self.folder} has {free / 1e9:.3g} GB free; "
                "free some space, or move trainer.output_dir"
            )

    def _make_room(self) -> None:
        """Makes sure that the disk has room for a new checkpoint.

        When space is short, a checkpoint goes early if its remote copy reads back whole.
        """
        remote = self.uploads and self.uploads.remote
        for old in self.all():
            if remote and storage.free_bytes(self.folder) < self._size and step_of(old) in remote.steps():
                remote.verify(step_of(old))
                storage.remove_folder(old)
        self.check_room()


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("_")[2])


def find_checkpoints(path: Path) -> list[Path]:
    """Finds the checkpoints of a run folder or of its `checkpoints/`, oldest first, or the one given."""
    path = path.expanduser()
    found = (
        [path] if (path / STATE_FILE).is_file() else Checkpoints(path / "checkpoints").all() or Checkpoints(path).all()
    )
    if not found:
        raise CheckpointError(f"{path} is neither a checkpoint nor a run folder that holds one")
    return found


def with_model_of(checkpoint: Path, config: SkyRLConfig) -> SkyRLConfig:
    """The config with the checkpoint's adapter, and unless it names its own, its base model, template and tower."""
    if (checkpoint / "policy" / TINKER_FILE).exists():
        raise CheckpointError(
            f"the weights of {checkpoint} are on a Tinker server. Use the run's export/ as a model; "
            "trainer.hf_save_interval exports single steps"
        )
    state = read_state(checkpoint)
    stored, settings = from_mapping(state.settings), plain(config)
    model = stored.trainer.policy.model.model_dump() | {
        "path": config.trainer.policy.model.path or stored.trainer.policy.model.path
    }
    template = {
        "chat_template": config.generator.chat_template or stored.generator.chat_template,
        "chat_template_kwargs": stored.generator.chat_template_kwargs | config.generator.chat_template_kwargs,
        "chat_template_date": config.generator.chat_template_date or state.date,
    }
    vision = stored.trainer.vision.model_dump(include={"train_tower", "processor_kwargs"})
    vision |= config.trainer.vision.model_dump(exclude_defaults=True)
    merge(settings, {"trainer": {"policy": {"model": model}, "vision": vision}, "generator": template})
    return from_mapping(settings)
