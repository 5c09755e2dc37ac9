"""Defines what the sections of the config are made of: their types, and the marks that say who reads a key.

`seed: Annotated[Integer, EVERY_RUN | TRAINER]` is read by those commands. A mark on a section holds for all in it,
and a mark inside it narrows that.
"""

import enum
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo


class Commands(enum.Flag):
    RL = enum.auto()
    SFT = enum.auto()
    DPO = enum.auto()
    EVAL = enum.auto()
    SYNTHESIZE = enum.auto()
    INFERENCE = enum.auto()
    TRAINER = enum.auto()


RL, SFT, DPO, EVAL, SYNTHESIZE, INFERENCE, TRAINER = Commands
TRAINING = RL | SFT | DPO
SAMPLING = RL | EVAL | SYNTHESIZE
EVERY_RUN = TRAINING | SAMPLING


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_not_bool)]
Number = Annotated[float, BeforeValidator(_not_bool)]
Count = Annotated[Integer, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Whole = Annotated[Integer, Field(ge=0)]
Beta = Annotated[Number, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(listed)]
Dtype = Literal["auto", "float32", "bfloat16"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def keys_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, list[FieldInfo]]]:
    """Every dotted key that takes a value, with the fields on the way to it."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from ((key, [field, *inner]) for key, inner in keys_of(field.annotation, f"{prefix}{name}."))
        else:
            yield prefix + name, [field]
