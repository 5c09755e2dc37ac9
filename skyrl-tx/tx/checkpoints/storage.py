"""Stores folders of files, on this machine or behind an fsspec URL."""

import contextlib
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tx.error import TxError


class Storage:
    """Writes, reads and deletes checkpoint folders by their location.

    A location is a URL, an absolute path, or a path relative to `home`, so that `home` can be moved.
    """

    def __init__(self, home: Path) -> None:
        self._home = home

    def write(self, location: str, files: Mapping[str, bytes]) -> None:
        """Writes the files to `location`, and returns once they would survive a power cut.

        Nothing refers to a location before that.
        """
        system, folder = self._resolve(location)
        try:
            system.makedirs(folder, exist_ok=True)
            for name, data in files.items():
                system.pipe_file(f"{folder}/{name}", data)
            if isinstance(system, LocalFileSystem):
                for path in (*(f"{folder}/{name}" for name in files), folder, os.path.dirname(folder)):
                    _sync(path)
        except OSError:
            with contextlib.suppress(OSError):
                self.delete(location)
            raise

    def open(self, location: str, name: str) -> BinaryIO:
        system, folder = self._resolve(location)
        return system.open(f"{folder}/{name}", "rb")

    def read(self, location: str, name: str) -> bytes:
        system, folder = self._resolve(location)
        return system.cat_file(f"{folder}/{name}")

    def delete(self, location: str) -> None:
        system, folder = self._resolve(location)
        with contextlib.suppress(FileNotFoundError):
            system.rm(folder, recursive=True)

    def check_writable(self, root: str) -> None:
        probe = f"{root}/{uuid.uuid4().hex}"
        try:
            self.write(probe, {"probe": b"probe"})
            self.delete(probe)
        except Exception as error:  # each file system has its own
            raise TxError(f"cannot write checkpoints to {root}: {error}") from error

    def _resolve(self, location: str) -> tuple[fsspec.AbstractFileSystem, str]:
        return fsspec.url_to_fs(location) if "://" in location else (LocalFileSystem(), str(self._home / location))


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
