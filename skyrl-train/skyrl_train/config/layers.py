"""Builds a config from its layers. Later wins: defaults, `SKYRL_` variables, files, overrides."""

import codecs
import difflib
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from skyrl_gym.yaml_files import load_yaml
from skyrl_train.config.presets import make_way_for_preset
from skyrl_train.config.public_keys import translate
from skyrl_train.config.section import Section, Text, keys_of
from skyrl_train.config.trees import flatten, merge, nest, plain, replaced
from skyrl_train.error import ConfigError

FORMAT_VERSION = 1  # of config.toml, and with it of the run folder's layout
MAX_FILE_BYTES = 2**20
NULL = {"null": True}  # TOML has no null, and an environment's settings may hold one


def from_arguments[Config: Section](schema: type[Config], arguments: Iterable[str]) -> tuple[Config, set[str]]:
    """Builds a config from command-line arguments. It also returns the keys that the overrides name."""
    files, overrides = _split(arguments)
    variables = [
        (name.removeprefix("SKYRL_").lower().replace("__", "."), text)
        for name, text in sorted(os.environ.items())
        if name.startswith("SKYRL_") and "__" in name
    ]
    texts = {key for key, fields in keys_of(schema) if fields[-1].annotation in (str, Text | None)}
    given = (_layer(variables, texts), *map(read_file, files), _layer(overrides, texts))
    layers, tree = [*map(translate, given)], dict[str, Any]()
    for layer in layers:
        make_way_for_preset(tree, layer)
        merge(tree, layer)
    return _validate(schema, tree), set(flatten(layers[-1]))


def from_settings[Config: Section](schema: type[Config], settings: Mapping[str, Any]) -> Config:
    return _validate(schema, translate(plain(settings)))


def read_file(path: Path) -> dict[str, Any]:
    kind = path.suffix.lower()
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if kind not in (".toml", ".yaml", ".yml"):
            raise ValueError("its name must end in .toml, .yaml or .yml")
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        text = re.sub(r"\r\n?", "\n", text)
        tree = replaced(tomllib.loads(text), NULL, None) if kind == ".toml" else load_yaml(text, as_json=True)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"cannot read the config file {path}: line {line} is not UTF-8; save it as that") from error
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read the config file {path}: {error}") from error
    if not isinstance(tree, dict | None):
        raise ConfigError(f"the config file {path} must hold sections such as 'data' and 'trainer'")
    tree = tree or {}
    tree.pop("made_by", None)
    if (version := tree.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {version}, and this skyrl-train reads {FORMAT_VERSION}; upgrade it"
        )
    return tree


def _validate[Config: Section](schema: type[Config], tree: dict[str, Any]) -> Config:
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise ConfigError(_explain(error, dict(keys_of(schema)))) from None


def _split(arguments: Iterable[str]) -> tuple[list[Path], list[tuple[str, str]]]:
    files, overrides, remaining = [], [], iter(arguments)
    for argument in remaining:
        if argument == "@" or argument.startswith("--") and "=" not in argument:
            value = next(remaining, None)
            if value is None or value.startswith("--"):
                raise ConfigError(f"'{argument}' needs {'a file' if argument == '@' else 'a value'} after it")
            argument += value if argument == "@" else f"={value}"
        if argument.startswith("@"):
            files.append(Path(argument[1:]))
        elif "=" in argument:
            key, _, text = argument.partition("=")
            overrides.append((key.lstrip("+-"), text))
        else:
            raise ConfigError(
                f"cannot read the argument '{argument}'. Give a file as '@ FILE', a setting as 'key=value'"
            )
    return files, overrides


def _layer(settings: Iterable[tuple[str, str]], texts: Collection[str]) -> dict[str, Any]:
    """Parses keys and their values into one nested layer.

    `texts` are the keys that take text, even if it looks like a number.
    """
    layer: dict[str, Any] = {}
    for key, text in settings:
        merge(layer, nest(key.split("."), _parse_value(key, text, key in texts)))
    return layer


def _parse_value(key: str, text: str, takes_text: bool) -> Any:
    """Parses an override's value.

    Lists, tables and quoted text are YAML. Other text is a number, a boolean or null only if it is just that.
    """
    structured = text.startswith(("[", "{", "'", '"'))
    try:
        value = load_yaml(text, as_json=True)
    except yaml.YAMLError as error:
        if structured:
            raise ConfigError(f"cannot read the value of {key}, {text}: {getattr(error, 'problem', error)}") from None
        return text
    if structured or text in ("null", "~"):
        return value
    return value if isinstance(value, int | float) and text.split() == [text] and not takes_text else text


def _explain(error: ValidationError, known: Collection[str]) -> str:
    """Explains a failed validation, with one line for each mistake.

    Unknown keys come alone, since they may be the cause of the rest.
    """
    problems = error.errors()
    unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    lines: list[str] = []
    for problem in unknown or problems:
        key, given = ".".join(map(str, problem["loc"])), problem["input"]
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if unknown:
            for name in flatten({key: given}):
                lines.append(f"unknown key '{name}'. The nearest known one is '{_nearest(name, known)}'")
        elif problem["type"] == "model_type":
            lines.append(f"{key} is a section; set a key in it, such as {_nearest(f'{key}.', known)}")
        else:
            lines.append(f"{key}: {message}" + ("" if isinstance(given, dict) else f" (got {given!r})"))
    return "\n".join(dict.fromkeys(lines))


def _nearest(key: str, keys: Collection[str]) -> str:
    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key, known).ratio()
        last = difflib.SequenceMatcher(None, key.rpartition(".")[2], known.rpartition(".")[2]).ratio()
        return whole + last + known.startswith(key)

    return max(keys, key=likeness)
