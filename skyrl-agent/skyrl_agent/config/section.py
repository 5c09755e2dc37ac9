"""The base class and field types of a task file's sections, which are validated when they are read."""

import difflib
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from skyrl_gym.error import ConfigError


def beside(folder: Path, name: str) -> str:
    """Resolves a relative path against the task file's folder, if it exists there.

    Anything else, such as a hub name, stays as it is.
    """
    if name.startswith("generated:"):
        return f"generated:{beside(folder, name.removeprefix('generated:'))}"
    fixed = name.partition(":")[0].partition("{")[0]  # without `:Class` or `{instance_id}`
    if not fixed or not (folder / fixed).exists():
        return name
    return str(folder.absolute() / name)


def _located(name: str, info: ValidationInfo) -> str:
    return beside(info.context["folder"], name) if info.context else name


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


type Location = Annotated[str, Field(min_length=1), AfterValidator(_located)]
type Several[Item] = Annotated[tuple[Item, ...], BeforeValidator(_listed)]
type Count = Annotated[int, Field(ge=1, strict=True)]
type Seconds = Annotated[float, Field(gt=0)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def checked(cls, given: Mapping[str, Any], folder: Path, prefix: str = "") -> Self:
        try:
            return cls.model_validate(given, context={"folder": folder})
        except pydantic.ValidationError as error:
            # A mistyped key also leaves the right one missing, and the typo is the better thing to show.
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = ".".join(map(str, filter(lambda part: part != "", (prefix, *problem["loc"]))))
        if problem["type"] == "extra_forbidden":
            known = _keys_beside(cls, problem["loc"])
            near = difflib.get_close_matches(str(problem["loc"][-1]), known, n=1)
            hint = f"did you mean '{near[0]}'?" if near else f"the keys there are: {', '.join(known) or 'none'}"
            raise ConfigError(f"there is no key '{key}'; {hint}")
        if problem["type"] == "missing":
            raise ConfigError(f"the key '{key}' is required")
        if problem["type"] == "value_error":
            raise ConfigError(f"{key}: {problem['ctx']['error']}".removeprefix(": "))
        raise ConfigError(f"'{key}' cannot be {reprlib.repr(problem['input'])}: {problem['msg']}")


def _keys_beside(model: Any, place: tuple[int | str, ...]) -> list[str]:
    for step in place[:-1]:
        model = getattr(getattr(model, "model_fields", {}).get(step), "annotation", None)
    return list(getattr(model, "model_fields", ()))
