"""One `forward` or `forward_backward`, which may take many micro-batches."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from tx.models.adapter import Adapter
from tx.training.objectives import Config


class Outcome(NamedTuple):
    """The logprobs, loss and gradient of some of a job's sequences."""

    logprobs: np.ndarray
    loss: float
    gradient: dict[str, Array]  # on the device, in the adapter's layout


class Job:
    def __init__(
        self, adapter: Adapter, data: Mapping[str, np.ndarray], loss: str, config: Config, *, backward: bool
    ) -> None:
        """Starts a job over the sequences in `data`.

        `data` has `lengths` [sequences], `tokens` [tokens], `target_tokens` [tokens, K], and the loss's columns.
        """
        self.adapter, self.backward, self.loss, self.config = adapter, backward, loss, config
        self.lengths, self.tokens, self.targets = data["lengths"], data["tokens"], data["target_tokens"]
        self.columns = {name: data[name] for name in data.keys() - {"lengths", "tokens", "target_tokens"}}
        self.offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        self.done = 0  # sequences
        self.logprobs = np.zeros(self.targets.shape, np.float32)
        self.total = 0.0
        self.gradient: dict[str, Any] = {}  # on the device until the job has finished
        self.error: Exception | None = None

    @property
    def finished(self) -> bool:
        return self.error is not None or self.done == len(self.lengths)

    def advance(self, sequences: int, outcome: Outcome) -> None:
        self.logprobs[self.offsets[self.done] : self.offsets[self.done + sequences]] = outcome.logprobs
        self.done, self.total = self.done + sequences, self.total + outcome.loss
        self.gradient = _add(self.gradient, outcome.gradient) if self.gradient else outcome.gradient
        if self.finished:
            self.gradient = jax.device_get(self.gradient)

    def fail(self, error: Exception) -> None:
        self.error, self.gradient = error, {}


class Part(NamedTuple):
    """A job's share of one micro-batch: its next few sequences."""

    job: Job
    sequences: int

    @property
    def offsets(self) -> np.ndarray:
        return self.job.offsets[self.job.done : self.job.done + self.sequences + 1]


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: dict[str, Array], more: dict[str, Array]) -> dict[str, Array]:
    return total | {name: total[name] + tensor if name in total else tensor for name, tensor in more.items()}
