"""Turns a settings model into a command's flags, and its errors into one line."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import pydantic
import typer

from tx.error import TxError


def reporting_errors[**Arguments](command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    @functools.wraps(command)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except (TxError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from error

    return run


def with_flags(command: Callable[[Any], None]) -> Callable[..., None]:
    """Makes a CLI command of a function whose one argument is a pydantic model. Each field becomes a flag."""
    model = next(iter(inspect.signature(command).parameters.values())).annotation

    def run(**values: Any) -> None:
        try:
            settings = model(**values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise TxError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from error
        command(settings)

    parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.is_required() else field.default,
            annotation=Annotated[field.annotation, typer.Option(help=field.description)],
        )
        for name, field in sorted(model.model_fields.items(), key=lambda item: item[0] not in model.__annotations__)
    ]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return reporting_errors(run)
