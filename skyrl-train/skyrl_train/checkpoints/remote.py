"""Copies of a run's checkpoints in an object store."""

import contextlib
import hashlib
import logging
import posixpath
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, BinaryIO

import fsspec
from pydantic import AfterValidator, BaseModel

from skyrl_train import storage
from skyrl_train.checkpoints.versioned import MOVE_AWAY, parse_versioned
from skyrl_train.error import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
CHUNK_BYTES, FILES_AT_ONCE = 2**20, 8
MANIFEST, RECORD = "manifest.json", "record"
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}

RECORD_FILES = ("config.toml", "metrics.jsonl", "samples.jsonl", "wandb.json", "mlflow.json")
LEAST_SECONDS, LEAST_BYTES_A_SECOND = 300.0, 2e6  # an upload that is slower counts as stuck


def _inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ValueError(f"{name} is outside the checkpoint")
    return name


class _Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    files: dict[Annotated[str, AfterValidator(_inside)], str]  # each one's SHA-256
    record: list[Annotated[str, AfterValidator(_inside)]]  # the run folder's own files, as they were at this step


class RemoteCheckpoints:
    """Uploads, lists and downloads a run's checkpoints in an object store.

    A store has no renaming, so a copy counts once it has its manifest, which is written last and removed first.
    """

    def __init__(self, url: str) -> None:
        self.url, scheme = re.sub(r"://[^/@]+@", "://", url.rstrip("/")), url.partition(":")[0]
        try:
            self._store, self._root = fsspec.core.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            mend = f"install skyrl-train's extra '{_EXTRAS[scheme]}'" if scheme in _EXTRAS else error
            raise ConfigError(f"trainer.remote_ckpt_path: cannot open {scheme}://; {mend}") from error
        self._at_once = {"batch_size": FILES_AT_ONCE} if self._store.async_impl else {}

    def steps(self) -> list[int]:
        """The steps that have a whole copy, oldest first."""
        with self._reporting("read"):
            return [step for step in self._begun() if self._store.exists(self._path(step, MANIFEST))]

    def read(self, step: int, name: str) -> bytes:
        with self._reporting("read"):
            return self._store.cat_file(self._path(step, name))

    def check_writable(self) -> None:
        with self._reporting("write to"):
            self._write(probe := posixpath.join(self._root, ".probe"), b"")
            self._store.rm_file(probe)

    def upload(self, step: int, checkpoint: Path, record: Mapping[str, tuple[BinaryIO, int]]) -> None:
        """Copies a checkpoint, and of each open file in `record` as many bytes as it had at that step."""
        files = {path.relative_to(checkpoint).as_posix(): path for path in checkpoint.rglob("*") if path.is_file()}
        with self._reporting("write to"):
            copies = [self._path(step, name) for name in files]
            for copy in copies:
                self._make_parent(copy)
            self._store.put([*map(str, files.values())], copies, **self._at_once)
            for (name, path), size in zip(files.items(), self._store.sizes(copies), strict=True):
                if size != path.stat().st_size:
                    raise OSError(f"{name} has {size} bytes there, and {path.stat().st_size} here")
            for name, (file, length) in record.items():
                self._make_parent(copy := self._path(step, RECORD, name))
                with self._store.open(copy, "wb") as written:
                    for start in range(0, length, CHUNK_BYTES):
                        written.write(file.read(min(CHUNK_BYTES, length - start)))
            manifest = _Manifest(files={name: _digest(path) for name, path in files.items()}, record=[*record])
            self._write(self._path(step, MANIFEST), manifest.model_dump_json(indent=2).encode())

    def verify(self, step: int) -> None:
        """Reads the whole copy back, and raises if a file is damaged."""
        for name, digest in self._manifest(step).files.items():
            with self._reporting("read"), self._store.open(self._path(step, name), "rb") as copy:
                found = hashlib.file_digest(copy, "sha256").hexdigest()
            if found != digest:
                raise self._damaged(step, name)

    def download(self, step: int, checkpoint: Path, run: Path) -> None:
        manifest = self._manifest(step)
        with storage.write_folder(checkpoint) as partial:
            copies, paths = [self._path(step, n) for n in manifest.files], [partial / n for n in manifest.files]
            for path in paths:
                path.parent.mkdir(parents=True, exist_ok=True)
            with self._reporting("download from"):
                self._store.get(copies, [*map(str, paths)], **self._at_once)
            for name, digest in manifest.files.items():
                if _digest(partial / name) != digest:
                    raise self._damaged(step, name)
            for name in manifest.record:
                storage.write_file(run / name, self.read(step, f"{RECORD}/{name}").decode(errors="replace"))

    def prune(self, keep: int) -> None:
        """Removes all but the newest `keep` copies, and the broken-off uploads that are older than a whole one."""
        whole = self.steps()
        kept = whole[-keep:] if keep > 0 else whole
        with self._reporting("write to"):
            for step in self._begun():
                if whole and step < whole[-1] and step not in kept:
                    if step in whole:
                        self._store.rm_file(self._path(step, MANIFEST))
                    self._store.rm(self._path(step), recursive=True)

    def _begun(self) -> list[int]:
        try:
            names = [posixpath.basename(path.rstrip("/")) for path in self._store.ls(self._root, detail=False)]
        except FileNotFoundError:
            return []
        return sorted({int(found[1]) for name in names if (found := re.fullmatch(r"global_step_(\d+)", name))})

    def _manifest(self, step: int) -> _Manifest:
        return parse_versioned(_Manifest, self.read(step, MANIFEST), f"{self.url}/global_step_{step}/{MANIFEST}")

    def _damaged(self, step: int, name: str) -> CheckpointError:
        return CheckpointError(f"{self.url}/global_step_{step}/{name} is damaged. {MOVE_AWAY}")

    def _path(self, step: int, *names: str) -> str:
        return posixpath.join(self._root, f"global_step_{step}", *names)

    def _write(self, path: str, data: bytes) -> None:
        self._make_parent(path)
        self._store.pipe_file(path, data)

    def _make_parent(self, path: str) -> None:
        """Makes a file's folder, if the store has folders.

        An object store has no folders, and would take this for a request to make the bucket.
        """
        if not self._store.async_impl:
            self._store.makedirs(posixpath.dirname(path), exist_ok=True)

    @contextlib.contextmanager
    def _reporting(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each store's client has errors of its own
            raise CheckpointError(f"cannot {doing} {self.url}: {type(error).__name__}: {error}") from error


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Uploads:
    """Uploads checkpoints in the background, one at a time.

    A save waits for the upload before it, so no checkpoint is removed while it is read.
    """

    def __init__(self, remote: RemoteCheckpoints, run: Path, keep: int) -> None:
        self.remote, self._run, self._keep = remote, run, keep
        self._thread: threading.Thread | None = None
        self._seconds = 0.0
        self._failure: str | None = None  # of the newest

    def start(self, step: int, checkpoint: Path, *, prune: bool = False) -> None:
        # The run only appends to these files or replaces them, so an open file and its length hold it as it is now.
        paths = [path for name in RECORD_FILES if (path := self._run / name).is_file()]
        record: dict[str, tuple[BinaryIO, int]] = {path.name: (path.open("rb"), path.stat().st_size) for path in paths}
        size = sum(path.stat().st_size for path in (*checkpoint.rglob("*"), *paths))
        self._seconds, self._failure = LEAST_SECONDS + size / LEAST_BYTES_A_SECOND, None
        self._thread = threading.Thread(target=self._upload, args=(step, checkpoint, record, prune), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join(self._seconds)
            if self._thread.is_alive():
                self._failure = f"an upload to {self.remote.url} is not done after {self._seconds:.0f} s"
                logger.warning("%s", self._failure)
            self._thread = None

    def finish(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            logger.info("waiting for the upload to %s", self.remote.url)
        self.wait()
        if self._failure is not None:
            raise CheckpointError(
                f"the last checkpoint is only in {self._run}: {self._failure}. The same command uploads it"
            )

    def _upload(self, step: int, checkpoint: Path, record: dict[str, tuple[BinaryIO, int]], prune: bool) -> None:
        try:
            self.remote.upload(step, checkpoint, record)
        except CheckpointError as error:
            if threading.current_thread() is self._thread:
                self._failure = str(error)
            logger.warning("step %d was saved here and not uploaded: %s", step, error)
            return
        finally:
            for file, _ in record.values():
                file.close()
        try:
            self.remote.prune(self._keep if prune else -1)
        except CheckpointError as error:
            logger.warning("older checkpoints stay: %s", error)
