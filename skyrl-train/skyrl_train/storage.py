"""Writing files and folders so that each is whole or absent, whenever the process dies."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from skyrl_train.error import CheckpointError


def write_file(path: Path, content: str | bytes) -> None:
    partial = _aside(path, "partial")
    with reporting(path):
        try:
            partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            _sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def append_line(path: Path, line: str) -> None:
    """Appends a line to a file. Readers must expect a last line that is cut short."""
    with reporting(path), path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


@contextlib.contextmanager
def write_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` if the block ends well."""
    partial, replaced = _aside(path, "partial"), _aside(path, "removed")
    with reporting(path):
        for leftover in (partial, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            yield partial
            for written in (*partial.rglob("*"), partial):
                _sync(written)
            if path.exists():
                path.rename(replaced)
            partial.rename(path)
            _sync(path.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        shutil.rmtree(replaced, ignore_errors=True)


def remove_folder(path: Path) -> None:
    with reporting(path):
        shutil.rmtree(path.rename(_aside(path, "removed")))


def remove_leftovers(folder: Path) -> None:
    """Frees the space of what a killed process was writing or removing."""
    for leftover in (*folder.glob(".global_step_*.partial"), *folder.glob(".global_step_*.removed")):
        shutil.rmtree(leftover, ignore_errors=True)


def free_bytes(path: Path) -> int:
    """The free space on the disk that `path` is on, or would be."""
    path = path.absolute()
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror or error}") from error


def _aside(path: Path, why: str) -> Path:
    return path.with_name(f".{path.name}.{why}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
