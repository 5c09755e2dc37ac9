"""The display of a running job: a line for each step, and in a terminal a bar below them."""

import datetime
import time
from collections import deque
from collections.abc import Mapping
from typing import Self

from rich import progress
from rich.console import Console

from skyrl_train.tracking.notices import failures_beside

_SHOWN = {
    "reward/avg_raw_reward": "reward {:.3f}",
    "opd/reverse_kl": "KL from the teacher {:.3f}",
    "rollout/reply_length": "reply {:.0f} tokens",
    "policy/logprob_gap": "gap {:.0e}",
    "staleness/version_gap": "{:.1f} versions old",
    "policy/loss": "loss {:.3f}",
    "synthesize/kept": "kept {:.0f}",
    "timing/step": "{:.1f} s",
    "eval/all/avg_score": "eval score {:.3f}",
    "eval/all/reverse_kl": "eval KL {:.3f}",
    "eval/all/loss": "eval loss {:.3f}",
}


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description:<10}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[left]}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing takes the interpreter's lock from the decoder
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None, left="")
        self._ends: deque[tuple[int, float]] = deque(maxlen=21)  # recent steps, and when they ended

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=activity)

    def show(self, step: int, last_step: int, metrics: Mapping[str, float]) -> None:
        """Updates the progress bar, and prints the step's line.

        The time left comes from the recent steps' wall clock, so it covers evaluation and saving.
        """
        self._ends.append((step, time.monotonic()))
        (first, since), left = self._ends[0], ""
        if first < step < last_step:
            seconds = (self._ends[-1][1] - since) / (step - first) * (last_step - step)
            left = f"{datetime.timedelta(seconds=round(seconds))} left"
        self._bar.update(self._task, completed=step, total=last_step, left=left)
        shown = metrics.keys() - ({"policy/loss"} if "tokens/sampled" in metrics else set())  # in RL it says nothing
        if figures := [
            _SHOWN[key].format(metrics[key]) + failures_beside(key, metrics) for key in _SHOWN if key in shown
        ]:
            self._console.print("  ".join([f"step {step}/{last_step}", *figures, left]).rstrip())
