"""Prefills and scores prompts, with a cache so that a repeated prompt is computed once."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from tx.buckets import bucket, pad, power_of_two
from tx.error import TxError
from tx.layers.linear import Routing
from tx.models.adapter import Adapter
from tx.models.decoder import LayerCache, Model, Places
from tx.models.slots import Slots
from tx.sampling.choice import score, width_for

REMEMBERED = 8  # prompts
CHUNK = 128  # tokens whose logits exist at once
ABSENT_LOGPROB = -99999.0  # with id 0, how the SDK spells an empty place among the top k
DIVERGED = "the adapter gives logits that are not finite; its weights have diverged"


class Prefill(NamedTuple):
    cache: list[LayerCache]
    hidden: Array  # [padded prompt, hidden]
    next_logits: Array  # [1, vocabulary]


class Prompts:
    """Prefills prompts and caches the last few, since clients often ask for a group's samples one request at a time."""

    def __init__(self, model: Model, budget: int) -> None:
        self._model, self._budget = model, budget
        self._recent: OrderedDict[tuple[Adapter | None, bytes], Prefill] = OrderedDict()
        self._slots = Slots(model, [])
        self.computed_tokens = 0

    def prefill(self, adapter: Adapter | None, prompt: np.ndarray) -> Prefill:
        key = (adapter, prompt.tobytes())
        found = self._recent[key] = self._recent.pop(key) if key in self._recent else self._compute(adapter, prompt)
        while len(self._recent) > REMEMBERED or sum(len(each.hidden) for each in self._recent.values()) > self._budget:
            self._recent.popitem(last=False)
        return found

    def score(
        self, adapter: Adapter | None, prompt: np.ndarray, hidden: Array, last: int, top: int
    ) -> dict[str, np.ndarray]:
        """Returns the logprobs of the prompt's `last` tokens, and of the `top` likeliest tokens at those positions."""
        scores, top = np.full(len(prompt), np.nan, np.float32), min(top, self._model.architecture.vocabulary)
        ids, logprobs = np.zeros((len(prompt), top), np.int32), np.full((len(prompt), top), ABSENT_LOGPROB, np.float32)
        for at in _chunks(np.arange(len(prompt) - last, len(prompt))):
            own, top_ids, top_logprobs = self._score(adapter, hidden, at - 1, prompt[at, None], top)
            scores[at], ids[at], logprobs[at] = own[:, 0], top_ids[:, :top], top_logprobs[:, :top]
        return {"prompt_logprobs": scores, "prompt_topk_ids": ids, "prompt_topk_logprobs": logprobs}

    def score_targets(self, adapter: Adapter | None, hidden: Array, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the logprob of each of `targets`, or 0 for the id -1.

        A target is the prompt's position that predicts it, its column, and its id. They are sorted by position.
        """
        logprobs, wanted = np.zeros(len(targets), np.float32), np.flatnonzero(targets[:, 2] >= 0)
        positions, _, ids = targets[wanted].T
        columns = np.arange(len(wanted)) - np.searchsorted(positions, positions)
        for at in _chunks(np.unique(positions)):
            own = slice(*np.searchsorted(positions, [at[0], at[-1] + 1]))
            cells = (np.searchsorted(at, positions[own]), columns[own])
            table = np.zeros((len(at), power_of_two(int(columns.max()) + 1)), np.int32)
            table[cells] = ids[own]
            logprobs[wanted[own]] = self._score(adapter, hidden, at, table, 0)[0][cells]
        return {"targets": targets, "target_logprobs": logprobs}

    def _compute(self, adapter: Adapter | None, prompt: np.ndarray) -> Prefill:
        slots, length = self._slots_for(adapter), bucket(len(prompt), 32)
        tokens: Any = pad(prompt, (length,))
        positions: Any = pad(np.arange(1, len(prompt) + 1, dtype=np.int32), (length,))[None] - 1
        places = Places(positions, *self._routing(slots, adapter, positions.shape))
        places = jax.device_put(places, self._model.devices.everywhere)
        hidden, cache = self._model.prefill(self._model.embed(tokens), slots.layers, places)
        self.computed_tokens += len(prompt)
        return Prefill(cache, hidden, self._logits(adapter, hidden, np.array([len(prompt) - 1])))

    def _score(
        self, adapter: Adapter | None, hidden: Array, positions: np.ndarray, targets: np.ndarray, top: int
    ) -> list[np.ndarray]:
        shape = (power_of_two(len(positions), 32),)
        scored = score(self._logits(adapter, hidden, pad(positions, shape)), pad(targets, shape), width_for(top))
        found = [each[: len(positions)] for each in jax.device_get(scored)]
        if not np.isfinite(found[0]).all():
            raise TxError(DIVERGED)
        return found

    def _logits(self, adapter: Adapter | None, hidden: Array, positions: np.ndarray) -> Array:
        slots = self._slots_for(adapter)
        return self._model.logits(_take(hidden, positions), slots.head, self._routing(slots, adapter, positions.shape))

    def _slots_for(self, adapter: Adapter | None) -> Slots:
        wanted = [] if adapter is None else [adapter]
        if self._slots.adapters != wanted:
            self._slots = Slots(self._model, wanted)
        return self._slots

    @staticmethod
    def _routing(slots: Slots, adapter: Adapter | None, shape: tuple[int, ...]) -> Routing:
        arrays: Any = (np.full(shape, slots.slot_of(adapter), np.int32), slots.scales)
        return Routing(*arrays)


def _chunks(positions: np.ndarray) -> Iterator[np.ndarray]:
    return (positions[start : start + CHUNK] for start in range(0, len(positions), CHUNK))


@jax.jit
def _take(hidden: Array, positions: Array) -> Array:
    return hidden[positions]
