"""The `skyrl-train` command. Each subcommand imports what it needs, so that `--help` is instant."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from skyrl_train.config import SkyRLConfig
    from skyrl_train.config.effects import Command, Server

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[@ FILE]... [KEY=VALUE]...",
        help="TOML or YAML files, then overrides such as trainer.seed=1. Later wins. docs/config.md lists the keys.",
        show_default=False,
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check, print the config and an estimate of memory, and stop.")]
Host = Annotated[str, typer.Option(help="The address to listen on. Any but a loopback one needs SKYRL_API_KEY.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")]
_TAKES_SETTINGS = {"ignore_unknown_options": True}  # `--a.b 1` is a setting too


@app.callback()
def main() -> None:
    """Train language models with reinforcement learning."""
    from skyrl_train.compute import tune_allocator

    tune_allocator()


@app.command(context_settings=_TAKES_SETTINGS)
def rl(settings: Settings = None, dry_run: DryRun = False) -> None:
    """Train on an environment's rewards. The same command again resumes the run."""
    _run("rl", settings, dry_run)


@app.command(context_settings=_TAKES_SETTINGS)
def sft(settings: Settings = None, dry_run: DryRun = False) -> None:
    """Train on the assistant's messages in conversations."""
    _run("sft", settings, dry_run)


@app.command(context_settings=_TAKES_SETTINGS)
def dpo(settings: Settings = None, dry_run: DryRun = False) -> None:
    """Train on pairs of a chosen and a rejected reply."""
    _run("dpo", settings, dry_run)


@app.command("eval", context_settings=_TAKES_SETTINGS)
def evaluate(settings: Settings = None) -> None:
    """Score a model, a run's checkpoints or an endpoint on data.val_data."""
    _run("eval", settings)


@app.command(context_settings=_TAKES_SETTINGS)
def synthesize(settings: Settings = None) -> None:
    """Sample on data.train_data, and keep the good episodes as data for sft."""
    _run("synthesize", settings)


@app.command(context_settings=_TAKES_SETTINGS)
def preflight(settings: Settings = None) -> None:
    """Try in minutes all that a long rl run depends on. The run folder is left as it is."""
    from skyrl_train.entrypoints.terminal import as_command

    with as_command():
        config = _config("rl", settings)
        from skyrl_train.entrypoints.preflight import run_preflight

        run_preflight(config)


@app.command(context_settings=_TAKES_SETTINGS)
def inference(settings: Settings = None, host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Serve the native engine through an OpenAI-compatible API."""
    from skyrl_train.entrypoints.terminal import as_command

    with as_command():
        from skyrl_train.entrypoints.servers import run_inference

        run_inference(_config("inference", settings), host, port)


@app.command(context_settings=_TAKES_SETTINGS)
def trainer(settings: Settings = None, host: Host = "127.0.0.1", port: Port = 8001) -> None:
    """Serve the learners to an orchestrator. Under torchrun they are sharded over its ranks."""
    from skyrl_train.entrypoints.terminal import as_command

    with as_command():
        from skyrl_train.entrypoints.servers import run_trainer

        run_trainer(_config("trainer", settings), host, port)


@app.command(context_settings=_TAKES_SETTINGS)
def orchestrator(settings: Settings = None) -> None:
    """Run rl on a running trainer and inference server, by default those at their usual ports."""
    _run("rl", settings, orchestrates=True)


@app.command()
def monitor(
    run_folders: Annotated[list[Path], typer.Argument(help="Live or finished runs.")],
    once: Annotated[bool, typer.Option("--once", help="Print and stop, even if a run goes on.")] = False,
    samples: Annotated[int, typer.Option(min=0, help="How many of the lowest-reward episodes to show.")] = 3,
    html: Annotated[Path | None, typer.Option(help="Write a report that compares the runs to this file.")] = None,
) -> None:
    """Show a run's curves, failures and lowest-reward episodes."""
    from skyrl_train.entrypoints.monitor import watch
    from skyrl_train.entrypoints.terminal import as_command

    with as_command():
        watch(run_folders, once=once, samples=samples, html=html)


@app.command()
def view(
    run_folders: Annotated[list[Path], typer.Argument(help="Live or finished runs, of skyrl-train or skyrl-agent.")],
    port: Port = 8008,
) -> None:
    """Serve a page on 127.0.0.1 with the runs' curves and every episode."""
    from skyrl_train.entrypoints.terminal import as_command
    from skyrl_train.entrypoints.view import view

    with as_command():
        view(run_folders, port)


@app.command()
def export(
    checkpoint: Annotated[Path, typer.Argument(help="A global_step_N folder, or a run folder for its latest.")],
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the LoRA adapter alone, for peft.")] = False,
    base_model: Annotated[str | None, typer.Option(help="Where the run's first model is now, if it moved.")] = None,
    dtype: Annotated[Literal["float32", "bfloat16"], typer.Option(help="Of the weights that it writes.")] = "float32",
    push: Annotated[str | None, typer.Option(help="Also upload it to this owner/name on the Hugging Face hub.")] = None,
) -> None:
    """Write a checkpoint as a model that transformers loads."""
    from skyrl_train.entrypoints.export import export_checkpoint
    from skyrl_train.entrypoints.terminal import as_command

    with as_command():
        export_checkpoint(checkpoint, folder, adapter=adapter, base_model=base_model, dtype=dtype, push=push)
        print(f"model:  {folder}")


def _config(command: "Command | Server", settings: list[str] | None) -> "SkyRLConfig":
    from skyrl_train.config.effects import note_foreign_overrides, refuse_foreign_overrides
    from skyrl_train.config.schema import load_with_overrides

    config, overridden = load_with_overrides(settings or ())
    if command == "inference" or command == "trainer":
        note_foreign_overrides(command, overridden)
    else:
        refuse_foreign_overrides(command, overridden)
    return config


def _run(command: "Command", settings: list[str] | None, dry_run: bool = False, orchestrates: bool = False) -> None:
    from skyrl_train.entrypoints.terminal import as_command

    with as_command():
        from skyrl_train.entrypoints import api, terminal
        from skyrl_train.setup.plan import plan_conversations, plan_episodes, with_servers

        config = _config(command, settings)
        config = with_servers(config) if orchestrates else config
        if command == "eval":
            terminal.print_evaluation(api.run_eval(plan_episodes(command, config, shares_state=False)))
        elif command == "synthesize":
            terminal.print_synthesis(api.run_synthesis(plan_episodes(command, config, shares_state=False)))
        else:
            plan = (
                plan_episodes(command, config, shares_state=False)
                if command == "rl"
                else plan_conversations(command, config)
            )
            if dry_run:
                api.dry_run(plan)
            else:
                terminal.print_training(api.run_plan(plan))
