"""Importing `module:Name` and `file.py:Name`."""

import functools
import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from skyrl_gym.error import RegistrationError

_FILE_MODULE = "_skyrl_gym_file_"
_found: dict[Path, Path] = {}  # where each file was, by the path that it was asked for by


def load_module(place: str) -> ModuleType:
    """Imports `module` or `file.py`, once. Give it names from the user's config, never from a data file."""
    try:
        return _import_file(Path(place).expanduser()) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise RegistrationError(f"cannot load '{place}': {_describe(error)}") from error


def load_callable(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    module = load_module(place)
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise RegistrationError(f"cannot load '{reference}': {place} defines no '{name}'") from None
    if not callable(found):
        raise RegistrationError(f"cannot load '{reference}': '{name}' is not a class or a function")
    return found


def loaded_files() -> dict[str, str]:
    """The path of each file that `load_module` has imported, by the name of its module."""
    return {name: str(module.__file__) for name, module in list(sys.modules.items()) if name.startswith(_FILE_MODULE)}


def _import_file(given: Path) -> ModuleType:
    path = given.absolute()
    if _found.get(given, path) != path and not path.is_file():  # an environment has changed the working folder
        path = _found[given]
    name = f"{_FILE_MODULE}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        _found[given] = path
        return sys.modules[name]
    if not path.is_file():
        raise RegistrationError(f"there is no file {path}")
    # The file may import its neighbours, as it could when run as a script. Last, so that they shadow nothing.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    _found[given] = path
    return module


def _describe(error: BaseException) -> str:
    if isinstance(error, RegistrationError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if "importlib" in frame.filename else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{where}"
