"""Makes a command behave as a process: its messages, its summary, its exit status, Ctrl-C and SIGTERM."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator

from skyrl_gym.streams import lasting_output
from skyrl_train.cancellation import Terminated, on_sigterm, raise_terminated
from skyrl_train.entrypoints.result import RunResult
from skyrl_train.error import Error
from skyrl_train.evaluation.synthesis import DATA_FILE
from skyrl_train.tracking.notices import failures_beside
from skyrl_train.tracking.text import printable

INTERRUPTED, TERMINATED = 130, 143  # what a shell reports for SIGINT and SIGTERM


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(label + printable(record.getMessage()), file=sys.stderr)  # looked up now: the progress bar replaces it


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Runs a block as a command, with its logging, signals and exit status.

    A mistake that the user can mend becomes one message and status 1. Anything else is our bug, and shows it.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for package in ("skyrl_train", "skyrl_gym"):
        logger = logging.getLogger(package)
        logger.handlers, logger.level, logger.propagate = [_ToTerminal()], logging.INFO, False
    with lasting_output():
        try:
            with on_sigterm(raise_terminated):
                yield
        except Error as error:
            sys.exit(f"error: {printable(error)}")
        except KeyboardInterrupt as stop:
            word, status = ("terminated", TERMINATED) if isinstance(stop, Terminated) else ("interrupted", INTERRUPTED)
            print(word, file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(status)  # after a second Ctrl-C the compute thread may be minutes from done


def print_training(result: RunResult) -> None:
    shown = {"score": "eval/all/avg_score", "held-out loss": "eval/all/loss", "held-out KL": "eval/all/reverse_kl"}
    for name, key in shown.items():
        for line in (line for line in result.metrics if line["step"] in (0, result.step)):
            when = f"after {line['step']} steps" if line["step"] else "before training"
            if (failures := failures_beside(key, line)) or line.get(key) is not None:
                print(f"{name} {when}: {'none' if line.get(key) is None else f'{line[key]:.3f}'}{failures}")
    print(f"model:  {result.folder / 'export'}")
    print(f"report: {result.folder / 'report.html'}")


def print_evaluation(result: RunResult) -> None:
    for line in result.metrics:
        sources = [found[1] for key in line if (found := re.fullmatch(r"eval/([^/]+)/failed", key))]
        for source in sources if len(sources) > 2 else sources[:1]:
            scores = {key.split("/", 2)[2]: value for key, value in line.items() if key.startswith(f"eval/{source}/")}
            words = [f"step {line['step']}"] if line["step"] else []
            words.append(printable(source) + (f": score {scores['avg_score']:.3f}" if "avg_score" in scores else ""))
            if "avg_score_low" in scores:
                words.append(f"(95%: {scores['avg_score_low']:.3f} to {scores['avg_score_high']:.3f})")
            words += [f"pass@{key[8:]} {value:.3f}" for key, value in scores.items() if key.startswith("pass_at_")]
            words += [f"{printable(key[7:])} {value:.3f}" for key, value in scores.items() if key.startswith("reward/")]
            print("  ".join([*words, f"failed {scores['failed']}"]))
    print(f"dumps:  {result.folder / 'dumped_evals'}")
    print(f"report: {result.folder / 'report.html'}")


def print_synthesis(result: RunResult) -> None:
    kept = sum(line["synthesize/kept"] for line in result.metrics)
    counts = (value for line in result.metrics for key, value in line.items() if re.fullmatch("episodes/.+/count", key))
    failed = sum(line["rollout/failed"] for line in result.metrics)
    print(f"kept {kept} of {sum(counts)} episodes; {failed} could not be scored")
    if not kept:
        print("none was good enough: lower data.min_reward, or raise generator.n_samples_per_prompt")
    print(f"data:   {result.folder / DATA_FILE}")
    print(f"report: {result.folder / 'report.html'}")
