"""One `forward` or `forward_backward`, which may take many micro-batches."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tx.models.adapter import Adapter, Tensors
from tx.training.losses import LOSSES, Config, Terms


class Outcome(NamedTuple):
    """The logprobs, loss and gradient of some of a job's sequences."""

    logprobs: np.ndarray
    loss: float
    gradient: Tensors


class Job:
    def __init__(
        self, adapter: Adapter, data: Mapping[str, np.ndarray], loss: str, config: Config, *, backward: bool
    ) -> None:
        """Starts a job over the sequences in `data`.

        `data` has `lengths` [sequences], `tokens` [tokens], `target_tokens` [tokens, K], and the loss's columns.
        """
        self.adapter, self.backward, self.loss, self._config = adapter, backward, LOSSES[loss], config
        self.lengths, self.tokens, self.targets = data["lengths"], data["tokens"], data["target_tokens"]
        self._columns = {name: data[name] for name in data.keys() - {"lengths", "tokens", "target_tokens"}}
        self.offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        self.done = 0  # sequences
        self.logprobs = np.zeros(self.targets.shape, np.float32)
        self.total = 0.0
        self.gradient: Tensors = {}
        self.error: Exception | None = None

    @property
    def finished(self) -> bool:
        return self.error is not None or self.done == len(self.lengths)

    def terms(self, logprobs: np.ndarray, start: int) -> Terms:
        """Returns the loss terms, and their derivative in the logprobs, for the tokens from `start` on."""
        columns = {name: column[start : start + len(logprobs)] for name, column in self._columns.items()}
        with np.errstate(all="ignore"):  # what is not finite fails the job later
            return self.loss.terms(logprobs.astype(np.float64), columns, self._config)

    def advance(self, sequences: int, outcome: Outcome) -> None:
        self.logprobs[self.offsets[self.done] : self.offsets[self.done + sequences]] = outcome.logprobs
        self.done, self.total = self.done + sequences, self.total + outcome.loss
        self.gradient = add_into(self.gradient, outcome.gradient)


class Part(NamedTuple):
    """A job's share of one micro-batch: its next few sequences."""

    job: Job
    sequences: int

    @property
    def offsets(self) -> np.ndarray:
        return self.job.offsets[self.job.done : self.job.done + self.sequences + 1]


def add_into(total: Tensors, more: Tensors) -> Tensors:
    """Adds `more` into `total` in place, and returns `total`. It takes over the memory of both."""
    for name, tensor in more.items():
        total[name] = np.add(total[name], tensor, out=total[name]) if name in total else tensor
    return total
