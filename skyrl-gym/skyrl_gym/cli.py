"""The `skyrl-gym` command."""

import contextlib
import inspect
import json
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from skyrl_gym.data import Row, progress, read_rows
from skyrl_gym.envs.registration import EnvSpec, known_ids, resolve
from skyrl_gym.error import ConfigError, DataError, Error

app = typer.Typer(
    help="Environments for reinforcement learning on language models.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

EnvName = Annotated[str, typer.Argument(metavar="ENV", help="A registered id, module:Class or file.py:Class.")]
Data = Annotated[str | None, typer.Option(help="A file, a hub name or generated:... Default: the generated rows.")]
Columns = Annotated[list[str] | None, typer.Option("--column", metavar="OURS=YOURS", help="Such as prompt=Problem.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting of the environment.")]

# All but tab and line feed, and the marks that reorder text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _say(text: str, err: bool = False) -> None:
    typer.echo(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), err=err)


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(record.getMessage(), err=True)


@contextlib.contextmanager
def _messages_for_errors() -> Iterator[None]:
    progress.logger.handlers = [_ToTerminal()]
    progress.logger.setLevel(logging.INFO)
    try:
        yield
    except Error as error:
        _say(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _pairs(option: str, written: Sequence[str] | None) -> dict[str, str]:
    if bad := [pair for pair in written or () if "=" not in pair]:
        raise ConfigError(f"{option} takes NAME=VALUE, not {bad[0]!r}")
    return dict(pair.split("=", 1) for pair in written or ())


def _settings(written: Sequence[str] | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in _pairs("--set", written).items():
        *parents, name = key.split(".")
        section = settings
        for parent in parents:
            if not isinstance(section := section.setdefault(parent, {}), dict):
                raise ConfigError(f"--set gives '{parent}' a value, and also keys inside it")
        try:
            section[name] = json.loads(value)
        except (ValueError, RecursionError):
            section[name] = value
    return settings


def _rows(spec: EnvSpec, data: str | None, columns: Sequence[str] | None) -> Sequence[Row]:
    if not hasattr(spec.load(), "generate_rows") and data is None:
        raise DataError(f"'{spec.id}' generates no rows; give it some with --data")
    return read_rows(data or f"generated:{spec.id}:validation", _pairs("--column", columns))


@app.command("list")
def list_environments() -> None:
    """List the environments. Those marked * generate their own data."""
    for env_id in known_ids():
        try:
            env = resolve(env_id).load()
            mark, summary = "*" * hasattr(env, "generate_rows"), (inspect.getdoc(env) or "").partition("\n")[0]
        except Error as error:
            mark, summary = "", f"({error})"
        _say(f"{env_id + mark:<18} {summary}")


@app.command()
def prepare(
    name: Annotated[str, typer.Argument(help="gsm8k, aime, spider, livecodebench, humaneval or search_qa.")],
    output_dir: Annotated[Path | None, typer.Option(help="The folder to write to. Default: data/NAME.")] = None,
    train: Annotated[list[str] | None, typer.Option(help="A local copy, in place of the hub's. Repeatable.")] = None,
    validation: Annotated[list[str] | None, typer.Option(help="Likewise. Default: a tenth of --train.")] = None,
    settings: Set = None,
) -> None:
    """Write a public data set as train.parquet and validation.parquet."""
    from skyrl_gym.data import prepare as preparing

    folder = (output_dir or Path("data", name)).expanduser()
    with _messages_for_errors():
        counts = preparing.prepare(name, folder, train or (), validation or (), _settings(settings))
    for what, count in counts.items():
        _say(
            f"{folder / what}.parquet: {count} rows"
            if what in ("train", "validation")
            else f"left out, {what}: {count}"
        )


@app.command()
def check(
    env: EnvName,
    data: Data = None,
    columns: Columns = None,
    settings: Set = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to play.")] = 20,
    answer_format: Annotated[str | None, typer.Option(help="A right reply, with {} for the ground truth.")] = None,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for each call to the environment.")] = 60.0,
) -> None:
    """Audit an environment and its data. The exit code is 1 if a check fails."""
    from skyrl_gym.audit import Audit

    failed = False
    with _messages_for_errors():
        if answer_format is not None and "{}" not in answer_format:
            raise ConfigError("--answer-format needs {} where the ground truth goes")
        spec = resolve(env)
        for finding in Audit(spec, _settings(settings), answer_format, timeout).run(_rows(spec, data, columns), rows):
            _say(f"{finding.verdict.upper():<5} {finding.check:<19} {finding.detail}")
            failed |= finding.verdict == "fail"
    raise typer.Exit(failed)


@app.command()
def play(
    env: EnvName,
    data: Data = None,
    columns: Columns = None,
    settings: Set = None,
    row: Annotated[int, typer.Option(min=1, help="The row to play, from 1.")] = 1,
) -> None:
    """Take the model's seat for one episode. An empty line sends a reply, unless a code block is open."""
    from skyrl_gym.rollout.text_episode import TextEpisode, message_text

    with _messages_for_errors():
        spec = resolve(env)
        if row > len(rows := _rows(spec, data, columns)):
            raise DataError(f"there are only {len(rows)} rows")
        with TextEpisode(spec, rows[row - 1], _settings(settings)) as episode:
            messages, total = episode.prompt, 0.0
            while True:
                for message in messages:
                    _say(f"[{message['role']}]\n{message_text(message)}\n")
                _say("[you; an empty line sends]")
                step = episode.step(_read_reply())
                messages, total = step.observations, total + step.reward
                _say(f"reward: {step.reward:g}\n")
                if step.done or episode.out_of_turns:
                    break
    _say(f"{'Solved' if step.success else 'Not solved'}. Total reward: {total:g}")


def _read_reply() -> str:
    text = ""
    while (line := sys.stdin.readline()) and (line.strip() or text.count("```") % 2):
        text += line
    if not text and not line:
        raise Error("the input ended before the episode did")
    return text.rstrip("\r\n")
