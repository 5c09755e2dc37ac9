"""Reads the rows of a data source, given its name."""

import contextlib
import inspect
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from skyrl_gym.data.columns import USUAL_COLUMNS, to_row
from skyrl_gym.data.progress import with_progress
from skyrl_gym.data.row import Row, RowStore
from skyrl_gym.envs.registration import resolve
from skyrl_gym.error import DataError, Error
from skyrl_gym.records.names import Records
from skyrl_gym.records.sources import read_records

_NAMED = ("env_class", "data_source")
_GENERATED = re.compile(r"generated:([^:]+(?::[\w.]+)??):(train|validation)(?::([1-9]\d{0,6}))?((?::\w+=[^:]*)*)")


def read_rows(source: str | os.PathLike[str], columns: Mapping[str, str] | None = None) -> Sequence[Row]:
    """Reads and checks every row of a source. `columns` maps our names to the source's."""
    source, columns = os.fspath(source), columns or {}
    if source.startswith("generated:"):
        records, columns = _generated(source), {}
    else:
        prompt = columns.get("prompt")
        wanted = USUAL_COLUMNS["prompt"] if prompt is None else (prompt, prompt.partition(".")[0])
        records = read_records(source, wanted, [columns.get("ground_truth", "answer")])
    rows = RowStore(to_row(record, columns, origin) for origin, record in with_progress(records, f"reading {source}"))
    if not rows:
        raise DataError(f"{source} has no rows")
    return rows


def _generated(source: str) -> Records:
    if (match := _GENERATED.fullmatch(source)) is None:
        raise DataError(
            f"{source}: write generated:<environment id>:<train or validation>, then if you like :<count> "
            "(under ten million) and any :<option>=<value>"
        )
    env_id, split, count, written = match.groups()
    try:
        generate = getattr(resolve(env_id).load(), "generate_rows", None)
        if generate is None:
            raise DataError(f"the environment '{env_id}' generates no data; give it a file")
        options = dict(_option(generate, *option.split("=", 1)) for option in written.split(":")[1:])
        # A row can name only a registered id. For `file.py:Class` the config's env_class applies.
        named = {"data_source": env_id.rpartition(":")[2]} if ":" in env_id else dict.fromkeys(_NAMED, env_id)
        for number, record in enumerate(generate(split, count and int(count), **options), 1):
            yield f"{source}, row {number}", {**named, **record}
    except Error as error:
        raise DataError(f"{source}: {error}") from None


def _option(generate: Callable[..., Any], name: str, text: str) -> tuple[str, Any]:
    """Parses an option of a `generated:` source, and checks it against the annotation of the generator's keyword."""
    import pydantic

    parameters = list(inspect.signature(generate, eval_str=True).parameters.values())[2:]
    known = {one.name: one.annotation for one in parameters if one.kind is not one.VAR_KEYWORD}
    if name not in known and len(known) == len(parameters):
        raise DataError(f"there is no option '{name}'; there {f'are {", ".join(known)}' if known else 'are none'}")
    value: Any = text
    if known.get(name) is not str:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text)
    if known.get(name, inspect.Parameter.empty) is inspect.Parameter.empty:
        return name, value
    try:
        return name, pydantic.TypeAdapter(known[name]).validate_python(value)
    except pydantic.ValidationError as error:
        raise DataError(f"the option '{name}' cannot be {text!r}: {error.errors()[0]['msg']}") from None
