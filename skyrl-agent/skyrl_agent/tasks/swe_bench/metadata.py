"""Gives a checkout what installing it would: package metadata, and the version file that its build generates.

It reads the project's files, and runs none of them.
"""

import configparser
import contextlib
import re
import tomllib
from pathlib import Path
from typing import Any

_VERSION_FILE_KEYS = (
    "tool.setuptools_scm.write_to",
    "tool.setuptools_scm.version_file",
    "tool.hatch.build.hooks.vcs.version-file",
    "tool.versioningit.write.file",
)
_VERSION_FILE = """__version__ = version = {version!r}
__version_tuple__ = version_tuple = {numbers!r}
__commit_id__ = commit_id = None
"""


def add_metadata(folder: Path, version: str) -> None:
    """Writes what is missing. `version` is used unless the project states its own."""
    project, setup = _Project(folder), _text(folder / "setup.py")
    name = project.get("project.name", "tool.poetry.name", "metadata.name") or _keyword(setup, "name")
    stated = project.get("project.version", "tool.poetry.version", "metadata.version") or _keyword(setup, "version")
    version = stated if re.fullmatch(r"\d[\w.+!-]*", stated) else version
    if written := project.get(*_VERSION_FILE_KEYS) or _keyword(setup, "write_to"):
        path, numbers = (folder / written).resolve(), tuple(map(int, re.findall(r"\d+", version)[:3]))
        if path.is_relative_to(folder.resolve()) and path.parent.is_dir() and not path.exists():
            path.write_text(_VERSION_FILE.format(version=version, numbers=numbers) if path.suffix == ".py" else version)
    installed = [path for pattern in ("*.*-info", "src/*.*-info") for path in folder.glob(pattern)]
    if re.fullmatch(r"\w[\w.-]*", name) and not installed:
        (info := folder / f"{re.sub(r'[-.]', '_', name)}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(project.entry_points())


class _Project:
    """The tables of pyproject.toml and the sections of setup.cfg. A file that cannot be read adds none."""

    def __init__(self, folder: Path) -> None:
        self._tables: dict[str, Any] = {}
        with contextlib.suppress(configparser.Error):
            (setup := configparser.ConfigParser(interpolation=None)).read_string(_text(folder / "setup.cfg"))
            self._tables |= {name: dict(section) for name, section in setup.items()}
        with contextlib.suppress(tomllib.TOMLDecodeError):
            self._tables |= tomllib.loads(_text(folder / "pyproject.toml"))

    def get(self, *keys: str) -> str:
        """The first of these dotted keys that holds text."""
        return next((value for value in map(self._at, keys) if isinstance(value, str)), "")

    def entry_points(self) -> str:
        tables = {"console_scripts": self._at("project.scripts"), **(self._at("project.entry-points") or {})}
        groups = {name: [f"{key} = {to}" for key, to in table.items()] for name, table in tables.items() if table}
        groups |= {name: text.split("\n") for name, text in self._tables.get("options.entry_points", {}).items()}
        return "".join("\n".join([f"[{name}]", *filter(None, lines), ""]) for name, lines in groups.items())

    def _at(self, key: str) -> Any:
        value: Any = self._tables
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""


def _keyword(code: str, name: str) -> str:
    """The text that setup.py gives for an argument or a key, if it writes that out."""
    found = re.search(rf"""(?<![\w.])["']?{name}["']?\s*[=:]\s*["']([^"'\n]+)["']""", code)
    return found[1] if found else ""
