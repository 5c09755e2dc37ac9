"""Describes a tool's parameters as a JSON schema, and checks the arguments that a model passes."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from skyrl_gym.copying import own_copy


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def tool_schema(name: str, method: Callable[..., Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, **own_copy(_description(method))}}


def checked_arguments(method: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a model's arguments to the annotated types, or raises a `ValueError` that the model can act on."""
    model, given = _parameters(method), dict(arguments)
    try:
        checked = model.model_validate(given)
    except pydantic.ValidationError as first:
        # Tags carry only text, so a list or an object arrives as JSON.
        for name in {str(problem["loc"][0]) for problem in first.errors() if problem["loc"]} & given.keys():
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                given[name] = json.loads(given[name])
        try:
            checked = model.model_validate(given)
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, one['loc']))[:100]}: {one['msg']}" for one in error.errors()[:5]]
            raise ValueError("; ".join(problems)) from None
    return {str(model.model_fields[field].alias): getattr(checked, field) for field in checked.model_fields_set}


@functools.cache
def _description(method: Callable[..., Any]) -> dict[str, Any]:
    parameters = _parameters(method).model_json_schema(schema_generator=_Untitled)
    del parameters["title"], parameters["additionalProperties"]
    return {
        "description": (docstring_parser.parse(method.__doc__ or "").description or "").strip(),
        "parameters": parameters,
    }


@functools.cache
def _parameters(method: Callable[..., Any]) -> type[pydantic.BaseModel]:
    described = {one.arg_name: one.description for one in docstring_parser.parse(method.__doc__ or "").params}
    hints = get_type_hints(method, include_extras=True)
    fields: dict[str, Any] = {}
    for index, (name, parameter) in enumerate(inspect.signature(method).parameters.items()):
        if (index == 0 and name == "self") or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        # By alias, since a parameter may be called `json` or `schema`, as pydantic's own attributes are.
        fields[f"field{index}"] = hints.get(name, Any), pydantic.Field(
            default, alias=name, description=described.get(name)
        )
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model("Parameters", __config__=config, **fields)
