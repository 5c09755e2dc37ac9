"""Uploading checkpoints while the run goes on."""

import logging
import threading
from pathlib import Path

from skyrl_train.checkpoints.remote import RemoteCheckpoints
from skyrl_train.error import CheckpointError

logger = logging.getLogger(__name__)

RECORD_FILES = ("config.toml", "metrics.jsonl", "samples.jsonl", "wandb.json", "mlflow.json")
LEAST_SECONDS, LEAST_BYTES_A_SECOND = 300.0, 2e6  # an upload that is slower counts as stuck


class Uploads:
    """One at a time: a save waits for the upload before it, so no checkpoint is removed while it is read."""

    def __init__(self, remote: RemoteCheckpoints, run: Path, keep: int) -> None:
        self.remote, self._run, self._keep = remote, run, keep
        self._thread: threading.Thread | None = None
        self._seconds = 0.0
        self._failure: str | None = None  # of the newest

    def start(self, step: int, checkpoint: Path, *, prune: bool = False) -> None:
        record = {name: (self._run / name).read_bytes() for name in RECORD_FILES if (self._run / name).is_file()}
        size = sum(path.stat().st_size for path in checkpoint.rglob("*"))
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

    def _upload(self, step: int, checkpoint: Path, record: dict[str, bytes], prune: bool) -> None:
        try:
            self.remote.upload(step, checkpoint, record)
        except CheckpointError as error:
            if threading.current_thread() is self._thread:
                self._failure = str(error)
            logger.warning("step %d was saved here and not uploaded: %s", step, error)
            return
        try:
            self.remote.prune(self._keep if prune else -1)
        except CheckpointError as error:
            logger.warning("older checkpoints stay: %s", error)
