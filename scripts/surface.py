"""Lists what a package promises to its users, a promise a line. Each package's tests/test_surface.py has its list."""

import difflib
import inspect
import json
import re
import tomllib
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import griffe
import pydantic
import typer

HEADING = (
    "What this package promises. A line that changes or goes is a break. `bash scripts/write-surface.sh` writes it."
)
_PROTOCOL_METHODS = re.compile(r"__(init|call|a?enter|a?exit|a?iter|len|getitem|contains)__")
_LABELS = ("abstractmethod", "classmethod", "staticmethod", "async")


def render(sections: Mapping[str, Iterable[str]]) -> str:
    lines = [HEADING]
    for title, entries in sections.items():
        lines += ["", f"== {title} ==", *entries]
    return "\n".join([*lines, ""])


def changes(listed: Path, found: str) -> str:
    """Empty if there are none."""
    lines = difflib.unified_diff(listed.read_text().splitlines(), found.splitlines(), "listed", "found", lineterm="")
    return "\n".join(lines)


def names(source: Path) -> Iterator[str]:
    """Those in each `__all__`. They are read from the source, since some modules need a package that is not here."""
    seen: dict[str, str] = {}
    for module in _modules(griffe.load(source.name, search_paths=[source.parent], allow_inspection=False)):
        for name in sorted(map(str, module.exports or ())):
            member, path = module.members[name], f"{module.path}.{name}"
            if member.is_alias and not member.target_path.startswith(f"{source.name}."):
                yield f"{path} is {member.target_path}"
            elif (first := seen.setdefault(member.canonical_path, path)) != path:
                yield f"{path} is {first}"
            else:
                yield from _describe(member, path)


def _modules(module: griffe.Module) -> Iterator[griffe.Module]:
    yield module
    for _, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module:
            yield from _modules(member)


def _describe(member: Any, path: str) -> Iterator[str]:
    member = member.final_target if member.is_alias else member
    if member.is_class:
        yield f"class {path}" + (f"({', '.join(map(str, member.bases))})" if member.bases else "")
        for name, inner in member.all_members.items():  # in their order, which matters in a tuple
            if not name.startswith(("_", "model_config")) or _PROTOCOL_METHODS.fullmatch(name):
                yield from _describe(inner, f"{path}.{name}")
    elif member.is_function:
        yield " ".join(
            [*(label for label in _LABELS if label in member.labels), member.signature(name=path, return_type=True)]
        )
    elif member.is_type_alias:
        yield f"type {path} = {member.value}"
    else:
        set_in_constructor = member.labels == {"instance-attribute"}
        value = f" = {member.value}" if member.value is not None and not set_in_constructor else ""
        yield path + (f": {member.annotation}" if member.annotation else "") + value


def commands(app: typer.Typer, name: str) -> Iterator[str]:
    return _commands(typer.main.get_command(app), name)


def _commands(command: Any, path: str) -> Iterator[str]:
    yield path
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        words = "/".join([*parameter.opts, *parameter.secondary_opts]) if is_option else parameter.name.upper()
        kind = re.sub(r"\w+\.(?=\w)", "", inspect.formatannotation(parameter.type_descriptor.annotation))
        yield f"{path} {words}: {kind}" + (" (required)" if parameter.required else _is(parameter.default))
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(inner, f"{path} {name}")


def keys(
    model: type[pydantic.BaseModel], prefix: str = "", defaults: pydantic.BaseModel | None = None
) -> Iterator[str]:
    """With their choices and defaults. `defaults` are those that an outer model gives this one."""
    for name, field in sorted(model.model_fields.items()):
        default = field.get_default(call_default_factory=True) if defaults is None else getattr(defaults, name)
        key = prefix + (field.alias or name)
        if isinstance(default, pydantic.BaseModel):
            yield from keys(type(default), f"{key}.", default)
        else:
            among = f": {'|'.join(choices)}" if (choices := _choices(field.annotation)) else ""
            yield key + among + (" (required)" if field.is_required() else _is(default))


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [*map(str, typing.get_args(annotation))]
    inner = [annotation.__value__] if isinstance(annotation, typing.TypeAliasType) else typing.get_args(annotation)
    return [choice for each in inner for choice in _choices(each)]


def _is(default: Any) -> str:
    return f" = {json.dumps(default, default=str)}"


def routes(app: Any) -> list[str]:
    """Of a FastAPI application."""
    paths = sorted(app.openapi()["paths"].items())
    return [f"{method.upper()} {path}" for path, methods in paths for method in sorted(methods)]


def variables(source: Path) -> list[str]:
    """The environment variables of our own that the source names."""
    text = "".join(path.read_text() for path in source.rglob("*.py"))
    return sorted(set(re.findall(r'"((?:SKYRL|TX)_[A-Z_]+)"', text)))


def extras(package: Path) -> list[str]:
    return sorted(tomllib.loads((package / "pyproject.toml").read_text())["project"]["optional-dependencies"])
