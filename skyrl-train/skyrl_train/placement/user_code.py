"""Taking the user's own Python files to other nodes."""

import os
import pickle
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skyrl_gym.envs import load_module, loaded_files
from skyrl_train.error import ConfigError

MAX_BYTES = 64 * 2**20


@dataclass(frozen=True)
class UserCode:
    files: dict[str, bytes]  # by absolute path
    search_path: list[str]  # the entries of sys.path that lead to them
    working_folder: str
    modules: dict[str, str]  # the files that were imported by their paths, by the names that they have in pickles

    @classmethod
    def of_this_process(cls) -> "UserCode":
        """Collects each imported module that is not installed, with its package or the Python files beside it."""
        paths = {path for folder in {*_own_folders()} for path in _python_files(folder)}
        if sum(path.stat().st_size for path in paths) > MAX_BYTES:
            largest = max(paths, key=lambda path: path.stat().st_size)
            raise ConfigError(f"your Python files, such as {largest}, are over 64 MiB; install them on the nodes")
        entries = [Path(entry).absolute() for entry in sys.path]
        leading = [str(entry) for entry in entries if any(path.is_relative_to(entry) for path in paths)]
        return cls({str(path): path.read_bytes() for path in sorted(paths)}, leading, os.getcwd(), loaded_files())

    def install(self) -> "Installed":
        """Makes the files available on this node.

        A node that has the same files uses them where they are, so they find the data beside them.
        """
        if os.path.isdir(self.working_folder):
            os.chdir(self.working_folder)
        root = ""
        if not all(Path(path).is_file() and Path(path).read_bytes() == text for path, text in self.files.items()):
            root = tempfile.mkdtemp(prefix="skyrl-train-code-")
            for path, text in self.files.items():
                Path(root + path).parent.mkdir(parents=True, exist_ok=True)
                Path(root + path).write_bytes(text)
        return Installed(root, [root + entry for entry in self.search_path], self.working_folder, self.modules)


@dataclass(frozen=True)
class Installed:
    root: str  # before each absolute path; empty if the files are in their own places
    search_path: list[str]
    working_folder: str
    modules: dict[str, str]

    def unpickle(self, data: bytes) -> Any:
        """Opens a pickle of the run's, which may name a class or function of a `file.py`."""
        for name, path in self.modules.items():
            if name.encode() in data:
                sys.modules[name] = load_module(self.locate(path))
        return pickle.loads(data)

    def locate(self, reference: str) -> str:
        """Where `file.py` or `file.py:Name` is on this node. Any other name stays as it is."""
        place, colon, name = (reference, "", "") if reference.endswith(".py") else reference.rpartition(":")
        if not place.endswith(".py"):
            return reference
        return f"{self.root}{Path(self.working_folder, Path(place).expanduser())}{colon}{name}"


def _own_folders() -> Iterator[Path]:
    installed = {*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()}
    installed -= {sysconfig.get_path("data")}  # the whole prefix, such as /usr
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        ours = name.partition(".")[0] in ("skyrl_gym", "skyrl_train", "skyrl_agent")
        if ours or not isinstance(file, str) or not os.path.isabs(file) or not file.endswith(".py"):
            continue
        if not any(file.startswith(folder + os.sep) for folder in installed):
            yield Path(file).parent


def _python_files(folder: Path) -> Iterator[Path]:
    yield from (path for path in folder.glob("*.py") if path.is_file())
    if (folder / "__init__.py").exists():
        for package in folder.glob("*/__init__.py"):
            yield from _python_files(package.parent)
