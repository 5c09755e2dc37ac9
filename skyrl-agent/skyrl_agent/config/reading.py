"""Reads a YAML task file, applies overrides, and validates the result as a `TaskFile`."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from skyrl_agent.config.schema import TaskFile
from skyrl_gym.error import ConfigError
from skyrl_gym.yaml_files import load_yaml

MAX_FILE_BYTES = 2**20
_CHOICES = ("agent", "task", "dispatcher", "backend")

type TaskSource = str | os.PathLike[str] | Mapping[str, Any] | TaskFile


def load_task(source: TaskSource, overrides: Iterable[str] = ()) -> TaskFile:
    """Reads and validates a task file.

    `source` is a YAML file or a mapping of its keys. An override is `a.b=value`, with the value in YAML.
    """
    if isinstance(source, TaskFile):
        if not (overrides := list(overrides)):
            return source
        tree, folder = source.model_dump(exclude_unset=True), source.folder
    elif isinstance(source, Mapping):
        tree, folder = copy.deepcopy(dict(source)), Path()
    else:
        tree, folder = _read(path := Path(source).expanduser()), path.parent
    tree = {key: value for key, value in tree.items() if value is not None}  # a heading with nothing under it
    for override in overrides:
        _override(tree, override)
    if tree.get("version", 1) != 1:
        raise ConfigError(f"the task file has version {tree['version']!r}, and this skyrl-agent reads version 1")
    return TaskFile.checked(tree, folder)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the task file {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB, so it is no task file")
    if not isinstance(tree := _parse(content, str(path)), dict):
        raise ConfigError(f"{path} must hold YAML keys such as agent, task and data")
    return tree


def _parse(content: bytes | str, name: str) -> Any:
    try:
        return load_yaml(content)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{name}{line}: {error.problem}{_unseen_cause(mark and mark.buffer or '')}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{name} is not UTF-8 text: {str(error).splitlines()[0]}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} cannot be read as YAML: {error}") from None


def _unseen_cause(text: str) -> str:
    """Returns a hint for a YAML error caused by white space that looks right in an editor, or else ""."""
    for number, line in enumerate(text.splitlines(), 1):
        if re.match(r" *\t", line):
            return f"; line {number} is indented with a tab, and YAML takes only spaces"
        if re.match(r" *\xa0|[ -]*\w+:\xa0", line):
            return f"; line {number} has a no-break space in place of a space"
    return ""


def _override(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise ConfigError(f"cannot read the argument '{override}'; write a setting as key=value")
    *parents, last = key.split(".")
    for depth, parent in enumerate(parents):
        inner = tree.get(parent) or {}
        if depth == 0 and parent in _CHOICES and isinstance(inner, str):
            inner = {"name": inner}
        if not isinstance(inner, dict):
            raise ConfigError(f"cannot set {key}: {parent} holds no keys, so give it whole")
        tree[parent] = inner
        tree = inner
    tree[last] = _parse(text, f"the value of {key}")
