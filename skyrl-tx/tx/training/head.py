"""Computes the loss and its gradient at the model's head, in chunks, so no whole tokens × vocabulary tensor exists."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tx.buckets import pad, power_of_two
from tx.layers.linear import Lora, Routing
from tx.models.adapter import Tensors
from tx.models.decoder import Head, Model
from tx.models.slots import Slots
from tx.training.job import Outcome, Part, add_into

CHUNK = 256  # tokens


class HeadPass:
    def __init__(self, model: Model, part: Part, hidden: np.ndarray) -> None:
        self._model, self._job, self._offsets, self._hidden = model, part.job, part.offsets, hidden
        self._slots = Slots(model, [part.job.adapter], layers=False)
        self._first = int(part.offsets[0])

    def run(self) -> tuple[Outcome, np.ndarray]:
        """Returns the logprobs, loss and head gradient as an `Outcome`, and the gradient of the hidden states."""
        job, first = self._job, self._first
        logprobs = np.zeros((len(self._hidden), job.targets.shape[1]), np.float32)
        terms, slopes = np.zeros(logprobs.shape), np.zeros(logprobs.shape)
        ahead = job.loss.whole_sequences or not job.backward
        if ahead:
            for rows, score, inputs in self._chunks():
                logprobs[rows] = self._trim(score(*inputs), logprobs[rows])
            for start, end in itertools.pairwise(self._offsets - first):
                terms[start:end], slopes[start:end] = job.terms(logprobs[start:end], first + start)
        gradient: Tensors = {}
        below = np.zeros_like(self._hidden)
        for rows, score, inputs in self._chunks() if job.backward else ():
            scores, pull_back = jax.vjp(score, *inputs)
            if not ahead:
                logprobs[rows] = self._trim(scores, logprobs[rows])
                terms[rows], slopes[rows] = job.terms(logprobs[rows], first + rows.start)
            if slopes[rows].any():
                with np.errstate(over="ignore"):
                    hidden, lora = pull_back(pad(slopes[rows].astype(np.float32), scores.shape))
                below[rows] = self._trim(hidden, below[rows])
                add_into(gradient, self._slots.gradient_of(job.adapter, [lora]))
        return Outcome(logprobs, float(terms.sum()), gradient), below

    def _chunks(self) -> Iterator[tuple[slice, Callable[[Array, Lora], Array], tuple[Array, Lora]]]:
        devices, targets = self._model.devices, self._job.targets[self._first : self._offsets[-1]]
        for start in range(0, len(targets), CHUNK * devices.copies):
            rows = slice(start, start + CHUNK * devices.copies)
            size = power_of_two(-(-len(targets[rows]) // devices.copies), 32) * devices.copies
            padded = pad(targets[rows], (size, 1 if targets.shape[1] == 1 else -(-targets.shape[1] // 8) * 8))
            score = functools.partial(_score, self._model.head, padded, self._slots.scales)
            yield rows, score, (jax.device_put(pad(self._hidden[rows], (size,)), devices.by_rows), self._slots.head)

    @staticmethod
    def _trim(padded: Any, like: np.ndarray) -> np.ndarray:
        return np.asarray(padded)[: like.shape[0], : like.shape[1]]


@jax.jit
def _score(head: Head, targets: Array, scales: Array, hidden: Array, lora: Lora) -> Array:
    logits = head(hidden, lora, Routing(jnp.ones(len(hidden), jnp.int32), scales))
    return jnp.take_along_axis(logits, targets, 1) - jax.nn.logsumexp(logits, 1, keepdims=True)
