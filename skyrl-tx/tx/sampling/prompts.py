"""Prefills and scores prompts, with a cache so that a repeated prompt is computed once."""

from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from tx.buckets import bucket, pad, power_of_two
from tx.layers.attention import KV
from tx.layers.linear import Routing
from tx.models.adapter import Adapter
from tx.models.decoder import Model, Places
from tx.models.slots import Slots
from tx.sampling.choice import likeliest, log_softmax

REMEMBERED = 8  # prompts
CHUNK = 128  # tokens whose logits exist at once
ABSENT_LOGPROB = -99999.0  # with id 0, how the SDK spells an empty place among the top k


class Prefill(NamedTuple):
    kv: list[KV]
    hidden: np.ndarray  # [prompt, hidden]
    next_logprobs: np.ndarray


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
        self, adapter: Adapter | None, prompt: np.ndarray, hidden: np.ndarray, last: int, top: int
    ) -> dict[str, np.ndarray]:
        """Returns the logprobs of the prompt's `last` tokens, and of the `top` likeliest tokens at those positions."""
        scores, top = np.full(len(prompt), np.nan, np.float32), min(top, self._model.architecture.vocabulary)
        ids, logprobs = np.zeros((len(prompt), top), np.int32), np.full((len(prompt), top), ABSENT_LOGPROB, np.float32)
        for start in range(len(prompt) - last, len(prompt), CHUNK):
            for at, row in enumerate(self._logprobs(adapter, hidden[:-1][start - 1 : start - 1 + CHUNK]), start):
                scores[at] = row[prompt[at]]
                if top:
                    ids[at] = likeliest(row, top)
                    logprobs[at] = row[ids[at]]
        return {"prompt_logprobs": scores, "prompt_topk_ids": ids, "prompt_topk_logprobs": logprobs}

    def _compute(self, adapter: Adapter | None, prompt: np.ndarray) -> Prefill:
        slots, length = self._slots_for(adapter), bucket(len(prompt), 32)
        tokens: Any = pad(prompt, (length,))
        positions: Any = np.arange(length, dtype=np.int32)[None]
        places = Places(positions, *self._routing(slots, adapter, positions.shape))
        x, kv = self._model.prefill(self._model.embed(tokens), slots.layers, places)
        hidden = np.asarray(x)[: len(prompt)]
        self.computed_tokens += len(prompt)
        return Prefill(kv, hidden, self._logprobs(adapter, hidden[-1:])[0])

    def _logprobs(self, adapter: Adapter | None, hidden: np.ndarray) -> np.ndarray:
        slots, rows = self._slots_for(adapter), 1 if len(hidden) == 1 else power_of_two(len(hidden), 32)
        padded: Any = pad(hidden, (rows,))
        logits = self._model.logits(padded, slots.head, self._routing(slots, adapter, (rows,)))
        return log_softmax(np.asarray(logits)[: len(hidden)])

    def _slots_for(self, adapter: Adapter | None) -> Slots:
        wanted = [] if adapter is None else [adapter]
        if self._slots.adapters != wanted:
            self._slots = Slots(self._model, wanted)
        return self._slots

    @staticmethod
    def _routing(slots: Slots, adapter: Adapter | None, shape: tuple[int, ...]) -> Routing:
        arrays: Any = (np.full(shape, slots.slot_of(adapter), np.int32), slots.scales)
        return Routing(*arrays)
