"""Prints docs/config.md with its tables made from the config's models. With --write, saves that."""

import inspect
import json
import sys
import typing
from pathlib import Path
from typing import Any

from skyrl_train.config.schema import SkyRLConfig
from skyrl_train.config.section import Section

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
MARK = "<!-- From here on, scripts/config_reference.py writes this page. -->"


def choices(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in choices(inner)]


def tables(section: type[Section], prefix: str) -> list[str]:
    """A section's own keys, with those of the small sections inside it. A large one gets its own table."""
    rows, later, seen = [], [], set()

    def walk(model: type[Section], path: str) -> None:
        own, repeated = inspect.get_annotations(model), []
        for name, field in sorted(model.model_fields.items(), key=lambda item: item[0] not in own):
            declared = name, next(base for base in model.__mro__ if name in inspect.get_annotations(base))
            if name not in own and declared in seen:  # the reference and the critic have the policy's parallel keys
                repeated.append(f"`{path}{name}`")
                continue
            seen.add(declared)
            meaning, inner = " ".join((field.description or "").split()), field.annotation
            if not (isinstance(inner, type) and issubclass(inner, Section)):
                default = "unset" if field.default in (None, (), {}) else f"`{json.dumps(field.default)}`"
                among = ", ".join(f"`{choice}`" for choice in choices(inner))
                rows.append(f"| `{path}{name}` | {default} | {meaning}{f' Choices: {among}.' if among else ''} |")
            elif meaning:
                rows.append(f"| `{path}{name}.*` | | {meaning} |")
            elif name == "algorithm":
                later.extend(tables(inner, f"{prefix}.{name}"))
            else:
                walk(inner, f"{path}{name}.")
        if repeated:
            rows.append(f"| {', '.join(repeated)} | | As the policy's. |")

    walk(section, "")
    return ["", f"## `{prefix}`", "", "| Key | Default | Meaning |", "|---|---|---|", *rows, *later]


if __name__ == "__main__":
    lines = [line for name, field in SkyRLConfig.model_fields.items() for line in tables(field.annotation, name)]
    page = "\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *lines, ""])
    if "--write" in sys.argv:
        PAGE.write_text(page)
    else:
        print(page, end="")
