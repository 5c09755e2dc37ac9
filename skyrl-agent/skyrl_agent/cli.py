"""The `skyrl-agent` command."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections import Counter
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from skyrl_gym.error import Error
from skyrl_gym.streams import lasting_output

if TYPE_CHECKING:
    from skyrl_agent.config.schema import TaskFile

app = typer.Typer(
    help="Run and train agents.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

TaskArgument = Annotated[Path, typer.Argument(metavar="TASK.yaml", help="docs/agents.md lists its keys.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as generator.max_turns=5.")]
OutputDir = Annotated[Path | None, typer.Option(help="The run's folder. Unset: outputs/<task file>-<command>.")]


@app.command()
def run(task: TaskArgument, overrides: Overrides = None, output_dir: OutputDir = None) -> None:
    """Evaluate on data.val_data, saving each episode. The same command goes on with a run that was stopped."""
    with _as_command(), _progress() as report:
        from skyrl_agent.evaluation.run import Evaluation
        from skyrl_agent.plan import Plan

        folder = output_dir or Path("outputs", f"{task.stem}-run")
        plan = Plan(task, overrides or ())
        evaluation = Evaluation(plan, folder.absolute(), report)  # a tool may change the working folder
        with plan.workers(usually=1) or contextlib.nullcontext():
            summary = _run(evaluation.run())
    for cause, count in summary["failures"].items():
        _say(f"{count} failed: {cause} (first at {evaluation.first_failed(cause)})")
    counts = ", ".join(f"{summary[outcome]} {outcome}" for outcome in ("solved", "wrong", "cut", "failed"))
    score = "none" if summary["avg_reward"] is None else f"{summary['avg_reward']:.3f}"
    print(f"{summary['episodes']} episodes: {counts}. Average reward: {score}. Saved in {folder}")
    raise typer.Exit(1 if summary["failed"] else 0)


@app.command()
def train(task: TaskArgument, overrides: Overrides = None, output_dir: OutputDir = None) -> None:
    """Train on data.train_data. The same command goes on with a run that was stopped."""
    with _as_command():
        from skyrl_agent.config.reading import load_task
        from skyrl_agent.integrations.backends import require

        file = load_task(task, overrides or ())
        require("skyrl_train", "train")
        from skyrl_agent.integrations import skyrl_train

        if output_dir or not {"output_dir", "run_name"} & file.trainer.keys():
            folder = output_dir or Path("outputs", f"{task.stem}-train")
            file = file.model_copy(update={"trainer": {**file.trainer, "output_dir": str(folder)}})
        logging.getLogger("skyrl_train").setLevel(logging.INFO)
        result = skyrl_train.run_training(file, workers=1)
    scores = [_score(line) for line in result.metrics if "eval/all/failed" in line]
    change = f" Score: {', '.join(scores[:1] + scores[1:][-1:])}." if scores else ""
    print(f"Trained to step {result.step}.{change} Saved in {result.folder}")


def _score(metrics: dict[str, Any]) -> str:
    score, failed = metrics.get("eval/all/avg_score"), metrics["eval/all/failed"]
    left_out = f" (without {failed} episodes that failed)" if failed else ""
    return f"{'none' if score is None else f'{score:.3f}'} at step {metrics['step']}{left_out}"


@app.command()
def check(
    task: TaskArgument,
    overrides: Overrides = None,
    output_dir: OutputDir = None,
    jobs: Annotated[int, typer.Option(min=1, help="Rows to try at once.")] = 4,
) -> None:
    """Grade each row's own solution and an empty one, and list the rows that cannot be trained on."""
    with _as_command(), _progress() as report:
        from skyrl_agent.evaluation.check import Check
        from skyrl_agent.plan import Plan

        folder = output_dir or Path("outputs", f"{task.stem}-check")
        findings = _run(Check(Plan(task, overrides or ()), folder.absolute(), jobs, report).run())
    for finding in (bad := [one for one in findings if one.problem]):
        _say(
            f"{finding.row.origin}: {finding.problem}" + (f"\n  The whole log is {finding.log}" if finding.log else "")
        )
    print(f"{len(findings)} rows: {len(bad)} cannot be trained on. The others are saved in {folder}")
    raise typer.Exit(1 if bad else 0)


@app.command()
def proxy(
    task: TaskArgument,
    overrides: Overrides = None,
    output_dir: OutputDir = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs a key in SKYRL_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0: any that is free.")] = 8100,
) -> None:
    """Serve the model at /episodes/NAME/v1, and record each episode's exact tokens."""
    with _as_command():
        from skyrl_agent.config.reading import load_task
        from skyrl_gym.chat import KEY_VARIABLE, listen

        file, key = load_task(task, overrides or ()), os.environ.get(KEY_VARIABLE) or None
        with listen(host, port, key) as listener:
            _run(_serve(file, listener, key, output_dir or Path("outputs", f"{task.stem}-proxy")))


async def _serve(file: "TaskFile", listener: socket.socket, key: str | None, folder: Path) -> None:
    from skyrl_agent.evaluation.folder import held
    from skyrl_agent.integrations.backends import backend_of
    from skyrl_agent.proxy.server import serving
    from skyrl_agent.proxy.standalone import Episodes, collect_rarely

    with held(folder) as saved:
        async with backend_of(file).open(file) as model:
            episodes = Episodes(model.policy, file.generator.within(model.context), file.model, saved)
            collect_rarely()
            try:
                async with serving(episodes.routes(key), listener):
                    host, port = listener.getsockname()[:2]
                    _say(f"serving at http://{f'[{host}]' if ':' in host else host}:{port}/episodes/NAME/v1")
                    await asyncio.Event().wait()
            finally:
                episodes.abandon_all()


def _run[Result](work: Coroutine[Any, Any, Result]) -> Result:
    """Runs a command's coroutine. SIGTERM and SIGHUP stop it cleanly, as Ctrl-C does."""
    endings = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]  # nohup
    before = {each: signal.signal(each, lambda *_: signal.raise_signal(signal.SIGINT)) for each in endings}
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        return asyncio.run(work)
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
        signal.signal(signal.SIGINT, interrupt)


@contextlib.contextmanager
def _as_command() -> Iterator[None]:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("skyrl_gym").setLevel(logging.INFO)  # the progress of a long pass over rows
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with lasting_output():
        try:
            yield
        except KeyboardInterrupt:
            _say("stopped; what has ended is saved")
            raise typer.Exit(130) from None
        except Exception as error:
            if not isinstance(error, Error | getattr(sys.modules.get("skyrl_train.error"), "Error", Error)):
                raise
            _say(f"error: {error}")
            raise typer.Exit(1) from None


@contextlib.contextmanager
def _progress() -> Iterator[Any]:
    """Yields a function that reports progress: as a bar on a terminal, and elsewhere as a line every 5%."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        line = bar.add_task("starting", total=None)

        def report(outcomes: Counter[str], total: int) -> None:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
            bar.update(line, description=counts, completed=outcomes.total(), total=total)
            if not console.is_terminal and outcomes and outcomes.total() % max(total // 20, 1) == 0:
                _say(f"{outcomes.total()}/{total}: {counts}")

        yield report


def _say(text: str) -> None:
    """Prints to stderr, blanking control characters so that a model's or program's text cannot steer the terminal."""
    print("".join(one if one.isprintable() or one == "\n" else " " for one in text), file=sys.stderr, flush=True)
