"""Digests of the user's own code, by which a resumed run notices that its reward or its loss has changed."""

import ast
import collections
import functools
import hashlib
import inspect
import os
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

MAX_FILES = 200  # a large checkout on the path must not hold up the start
_OURS = ("skyrl_gym", "skyrl_train", "skyrl_agent")
_MAIN = "the main script or notebook"


def code_digests(parts: Iterable[object]) -> dict[str, str]:
    """A digest for each file behind these classes, functions and modules, by the file's name.

    It follows imports as far as the user's own files go. Of an installed package, only a part's own file counts.
    Comments and layout do not. The main script also holds settings, so there only the code that a part reaches does.
    """
    parts, found = list(parts), collections.defaultdict[str, set[str]](set)
    files = [path for part in parts if (path := _file_of(part))]
    for part in _reached(parts):
        if _in_main(part):
            found[_MAIN].add(_digest(_text_of(part)))
        elif (path := _file_of(part)) and not _installed(path):
            files.append(path)
    files = [*dict.fromkeys(files)]
    for path in files:  # it grows meanwhile
        text, imported = _read(path)
        found[f"{path.parent.name}/{path.name}" if path.stem == "__init__" else path.name].add(_digest(text))
        files += sorted(imported.difference(files))[: max(MAX_FILES - len(files), 0)]
    return {name: _digest("".join(sorted(digests))) for name, digests in found.items()}


def changed_files(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Names the files that both have, with other digests. It is empty if there are none."""
    return ", ".join(sorted(name for name in before.keys() & now.keys() if before[name] != now[name]))


def _reached(parts: list[object]) -> Iterator[object]:
    """The parts, and the code that they hold: bases, methods, closures, and in the main script the globals in use."""
    waiting, seen = list(parts), {}
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen[id(part)] = part  # kept, so that its id is not given again
        if isinstance(part, type | FunctionType | ModuleType):
            yield part
        if isinstance(part, type | FunctionType):
            waiting += _held_by(part).values()
        elif isinstance(part, MethodType):  # of an experiment, which may hold classes
            waiting += [part.__func__, *getattr(part.__self__, "__dict__", {}).values()]
        elif isinstance(part, functools.partial):
            waiting += [part.func, *part.args, *part.keywords.values()]
        elif type(part) in (list, tuple):
            waiting += filter(callable, part)  # type: ignore[call-overload]
        elif isinstance(part, staticmethod | classmethod):
            waiting.append(part.__func__)


def _held_by(part: type | FunctionType) -> dict[str, Any]:
    if isinstance(part, type):
        own = {name: value for name, value in vars(part).items() if name not in ("__doc__", "__firstlineno__")}
        return own | {"__bases__": part.__bases__}
    held = {name: part.__globals__.get(name) for name in _names(part.__code__)} if _in_main(part) else {}
    for name, cell in zip(part.__code__.co_freevars, part.__closure__ or (), strict=True):
        try:
            held[name] = cell.cell_contents
        except ValueError:  # it has no value yet
            continue
    return held | {"__defaults__": part.__defaults__} | (part.__kwdefaults__ or {})


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def _in_main(part: object) -> bool:
    if isinstance(part, FunctionType):  # not by its `__module__`, which a decorator copies
        return part.__globals__.get("__name__") == "__main__"
    return isinstance(part, type) and part.__module__ == "__main__"


def _text_of(part: Any) -> str:
    """The bytecode of a function or a class, and the constants that it reads. A notebook has no file to read."""

    def written(value: object) -> str:
        if isinstance(value, CodeType):
            return f"{value.co_code.hex()} {value.co_names} {written(value.co_consts)}"
        if isinstance(value, tuple | frozenset):
            return repr((list if isinstance(value, tuple) else sorted)(map(written, value)))
        return repr(value) if isinstance(value, str | bytes | int | float) else ""  # a list or a dict may be state

    constants = {name: text for name, value in sorted(_held_by(part).items()) if (text := written(value))}
    return f"{part.__qualname__} {written(getattr(part, '__code__', None))} {constants}"


def _file_of(part: object) -> Path | None:
    module = inspect.getmodule(part) if isinstance(part, type | FunctionType | ModuleType) else None
    if module is None or module.__name__.partition(".")[0] in (*_OURS, "__main__"):
        return None
    file = getattr(module, "__file__", None) or ""
    return Path(file).absolute() if file.endswith(".py") else None


def _installed(path: Path) -> bool:
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return any(map(path.is_relative_to, [*libraries, *site.getsitepackages(), site.getusersitepackages()]))


def _read(path: Path) -> tuple[str, set[Path]]:
    """A file's code without its comments and layout, and the user's files that it imports, in any place."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            tree = ast.parse(path.read_bytes())
        text = ast.unparse(tree)
    except (OSError, SyntaxError, ValueError, RecursionError):  # one that is imported late may be broken
        return "", set()
    if _installed(path):
        return text, set()
    roots = [root for root in (path.parent, *(Path(entry).absolute() for entry in sys.path)) if not _installed(root)]
    places: list[Path] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, folders = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
            folders = [*path.parents[node.level - 1 : node.level]] if node.level else roots
        else:
            continue
        own = [name.split(".") for name in names if name.partition(".")[0] not in _OURS]
        places += [folder.joinpath(*name) for folder in folders for name in own]
    files = (file for place in places for file in (Path(f"{place}.py"), place / "__init__.py"))
    return text, {file for file in files if os.path.isfile(file)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
