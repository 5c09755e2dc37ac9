"""Computes the loss and its gradient at the model's head, in chunks, so no whole tokens × vocabulary tensor exists."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tx.buckets import pad, power_of_two
from tx.layers.linear import Lora, Routing
from tx.models.decoder import Head, Model
from tx.models.slots import Slots
from tx.training.job import Part
from tx.training.losses import LOSSES
from tx.training.objectives import OBJECTIVES, Columns, Config

CHUNK = 256  # tokens


class Chunk(NamedTuple):
    """Some tokens of a micro-batch, padded. The padding's cell is past the end, and its columns are zeros."""

    cells: Any  # [tokens]: each one's place among the hidden states
    targets: Any  # [tokens, K]
    columns: Any


class HeadPass:
    """Runs a part's tokens through the head, and leaves its results on the device, so that nothing waits for them."""

    def __init__(self, model: Model, part: Part, cells: np.ndarray, hidden: Array) -> None:
        self._model, self._job, self._cells, self._hidden = model, part.job, cells, hidden
        self._own, self._lengths = slice(part.offsets[0], part.offsets[-1]), np.diff(part.offsets)
        self.slots = Slots(model, [part.job.adapter], layers=False)
        self.logprobs: list[Array] = []  # by chunk, padded
        self.losses: list[Array] = []
        self.gradient: Lora = {}
        self.trains = False

    def run(self, below: Array | None) -> Array | None:
        """Computes the logprobs and the loss. Given `below`, writes the hidden states' gradient into it."""
        job, loss, config = self._job, self._job.loss, dict(self._job.config)
        columns: Any = {name: column[self._own] for name, column in job.columns.items()}
        fixed = (self._model.head, self.slots.head, self.slots.scales, self._hidden)
        if ahead := LOSSES[loss].whole_sequences or below is None:
            self.logprobs = [_logprobs(*fixed, chunk) for chunk in self._chunks({})]
            columns["sequences"] = np.repeat(np.arange(len(self._lengths), dtype=np.int32), self._lengths)[:, None]
            size, width = sum(map(len, self.logprobs)), self.logprobs[0].shape[1]
            padded = {name: _pad_column(column, size, width) for name, column in columns.items()}
            total, weights = _whole_loss(loss, self.logprobs, padded, config, len(self._cells))
            self.losses = [total]
            if below is None:
                return None
            loss, columns, config = "cross_entropy", {}, {}  # which has any derivative, given as its weights
        for at, chunk in enumerate(self._chunks(columns)):
            if ahead:
                chunk = chunk._replace(columns={"weights": weights[at]})
            elif not _has_gradient(loss, chunk.columns):
                self.logprobs.append(_logprobs(*fixed, chunk))
                continue
            logprobs, total, below, gradient = _train(loss, *fixed, chunk, config, below)
            self.gradient = _add(self.gradient, gradient) if self.gradient else gradient
            self.trains = True
            if not ahead:
                self.logprobs.append(logprobs)
                self.losses.append(total)
        return below

    def _chunks(self, columns: dict[str, np.ndarray]) -> Iterator[Chunk]:
        devices, targets = self._model.devices, self._job.targets[self._own]
        width = 1 if targets.shape[1] == 1 else -(-targets.shape[1] // 8) * 8
        for start in range(0, len(targets), CHUNK * devices.copies):
            rows = slice(start, start + CHUNK * devices.copies)
            size = power_of_two(-(-len(targets[rows]) // devices.copies), 32) * devices.copies
            cells = np.full(size, len(self._hidden), np.int32)
            cells[: len(targets[rows])] = self._cells[rows]
            padded = {name: _pad_column(column[rows], size, width) for name, column in columns.items()}
            yield Chunk(jax.device_put(cells, devices.by_rows), pad(targets[rows], (size, width)), padded)


def _pad_column(column: np.ndarray, size: int, width: int) -> np.ndarray:
    return pad(column, (size, 1 if column.shape[1] == 1 else width))


def _has_gradient(loss: str, columns: dict[str, np.ndarray]) -> bool:
    """Whether these tokens can add to the loss. A prompt's do not, except to DRO's penalty."""
    return loss == "dro" or bool(columns["weights" if loss == "cross_entropy" else "advantages"].any())


def _logits(head: Head, scales: Array, x: Array, lora: Lora) -> Array:
    return head(x, lora, Routing(jnp.ones(len(x), jnp.int32), scales))


@jax.jit
def _logprobs(head: Head, lora: Lora, scales: Array, hidden: Array, chunk: Chunk) -> Array:
    logits = _logits(head, scales, hidden.at[chunk.cells].get(mode="fill", fill_value=0), lora)
    return jnp.take_along_axis(logits, chunk.targets, 1) - jax.nn.logsumexp(logits, 1, keepdims=True)


def _terms(loss: str, logprobs: Array, columns: Columns, config: Config, real: Array) -> tuple[Array, Array]:
    terms, slopes = OBJECTIVES[loss](logprobs, columns, config)
    return jnp.where(real[:, None], terms, 0).sum(), jnp.where(real[:, None], slopes, 0)


@functools.partial(jax.jit, static_argnums=0)
def _whole_loss(
    loss: str, chunks: list[Array], columns: Columns, config: Config, count: int
) -> tuple[Array, list[Array]]:
    """Returns the loss over all the chunks' first `count` tokens, and minus its derivative, by chunk."""
    logprobs = jnp.concatenate(chunks)
    total, slopes = _terms(loss, logprobs, columns, config, jnp.arange(len(logprobs)) < count)
    return total, jnp.split(-slopes, np.cumsum([len(each) for each in chunks])[:-1])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=7)
def _train(
    loss: str, head: Head, lora: Lora, scales: Array, hidden: Array, chunk: Chunk, config: Config, below: Array
) -> tuple[Array, Array, Array, Lora]:
    """Returns a chunk's logprobs and loss, `below` with its hidden states' gradient, and the adapter's gradient."""
    x = hidden.at[chunk.cells].get(mode="fill", fill_value=0)
    logits, pull_back = jax.vjp(functools.partial(_logits, head, scales), x, lora)
    log_total = jax.nn.logsumexp(logits, 1, keepdims=True)
    logprobs = jnp.take_along_axis(logits, chunk.targets, 1) - log_total
    total, slopes = _terms(loss, logprobs, chunk.columns, config, chunk.cells < len(hidden))
    expected = jnp.exp(logits - log_total) * -slopes.sum(1, keepdims=True)
    dx, gradient = pull_back(expected.at[jnp.arange(len(x))[:, None], chunk.targets].add(slopes))
    return logprobs, total, below.at[chunk.cells].set(dx, mode="drop"), gradient


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Lora, more: Lora) -> Lora:
    return jax.tree.map(jnp.add, total, more)
