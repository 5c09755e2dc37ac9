"""Samples from a model that keeps more than keys and values, such as a recurrent state, through its own cache.

A group's prompt runs once and its cache is forked. A finished reply leaves the batch, and its state is kept for the
episode's next turn.
"""

import inspect
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from skyrl_gym.pictures import FIRST_PICTURE_ID
from skyrl_train.inference_engines.native.model import SamplerModel
from skyrl_train.inference_engines.native.scheduler import PREFILL_TOKENS, Request
from skyrl_train.models import states
from skyrl_train.models.sight import Shown
from skyrl_train.packing import Experts

ROOM_TO_GROW = 16  # tokens for each request, so that one that has just joined need not give way at once


@dataclass(frozen=True)
class Abilities:
    """What a model's cache is shown to do exactly."""

    decodes: bool = True  # goes on by one token; else every token runs the whole sequence again
    resumes: bool = True  # goes on by several
    joins: bool = True  # holds sequences of different lengths in one batch


@dataclass
class StateStep:
    requests: list[Request]
    epoch: int  # a state from an earlier one comes from older weights
    spare_tokens: int  # the room for the states that no request holds
    computed: int = 0

    @property
    def rows(self) -> range:
        return range(len(self.requests))


class StateScheduler:
    """Chooses the requests of each step, first come, first served. When memory is full, the newest gives way."""

    def __init__(self, kv_tokens: int, max_running: int, decoder: "StateDecoder") -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._kv_tokens, self._max_running, self._decoder, self._epoch = kv_tokens, max_running, decoder, 0

    def schedule(self) -> StateStep:
        while len(self.running) > 1 and self._tokens(self.running) > self._kv_tokens:
            self.waiting.appendleft(self.running.pop())
        while self.waiting and len(self.running) < self._max_running:
            if self.running and self._tokens([*self.running, self.waiting[0]], ROOM_TO_GROW) > self._kv_tokens:
                break
            self.running.append(self.waiting.popleft())
        return StateStep([*self.running], self._epoch, self._kv_tokens - self._tokens(self.running))

    def remove(self, request: Request) -> None:
        for queue in (self.running, self.waiting):
            if request in queue:
                queue.remove(request)

    def forget_prefixes(self) -> None:
        self._epoch += 1

    def reset(self) -> None:
        self.forget_prefixes()

    def _tokens(self, requests: Sequence[Request], more: int = 0) -> int:
        """A batch's memory, in tokens of KV. Each row is padded to the longest."""
        longest = max((len(request.ids) for request in requests), default=0)
        return len(requests) * (self._decoder.state_tokens + longest + more)


class _Row(NamedTuple):
    request: Request
    length: int  # of its ids that the cache has taken
    epoch: int
    shift: int  # of its positions, by its pictures


@dataclass
class _Batch:
    cache: Any
    rows: list[_Row]

    @property
    def length(self) -> int:
        return max(row.length for row in self.rows)


class _Saved(NamedTuple):
    cache: Any
    logits: Tensor | None  # of the next token
    routes: list[Experts]  # in pieces, if they are recorded


class StateDecoder:
    def __init__(self, model: SamplerModel, abilities: Abilities, token_bytes: int) -> None:
        self._model, self._can, self._token_bytes = model, abilities, token_bytes
        self._takes_positions = (
            abilities.decodes and "position_ids" in inspect.signature(model.model.forward).parameters
        )
        self.state_tokens = 0  # a sequence's recurrent state, in tokens of KV
        self._epoch = 0
        self.release()

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._model.load(weights)
        if self._can.decodes and not self.state_tokens:
            self.state_tokens = 1 + math.ceil(states.sizes_of(self._run([[0, 0]], [0], None)[1])[1] / self._token_bytes)

    def unload(self) -> None:
        self._model.unload()

    def release(self) -> None:
        self._batches: list[_Batch] = []
        self._saved: OrderedDict[tuple[int, ...], _Saved] = OrderedDict()  # by the ids behind each, oldest first

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._model.weights()

    @torch.no_grad()
    def __call__(self, step: StateStep) -> Float[Tensor, "requests vocabulary"]:
        if step.epoch != self._epoch:
            self._saved.clear()
            self._epoch = step.epoch
        batches, self._batches, logits = self._batches, [], dict[Request, Tensor]()
        while batches:
            if (batch := self._without_ended(batches.pop(), set(step.requests))) is not None:
                logits |= self._decode(batch, step)
                self._batches.append(batch)
        groups = defaultdict(list)
        for request in step.requests:
            if request not in logits:
                groups[tuple(request.ids)].append(request)
        for ids, requests in groups.items():
            cache, first, routes = self._prefill(ids, step)
            logits |= dict.fromkeys(requests, first)
            for request in requests if routes else ():
                request.note_routes(routes[0])
            if self._can.decodes:
                shift = self._model.sight.shift(ids)
                rows = [_Row(request, len(ids), step.epoch, shift) for request in requests]
                self._batches.append(_Batch(states.select(cache, [0] * len(rows)), rows))
        if self._can.joins and len(self._batches) > 1:
            parts = sorted(self._batches, key=lambda batch: -batch.length)
            rows = [row for part in parts for row in part.rows]
            self._batches = [_Batch(states.join([part.cache for part in parts]), rows)]
        held = sum(len(ids) + self.state_tokens for ids in self._saved)
        while self._saved and held > step.spare_tokens:
            held -= len(self._saved.popitem(last=False)[0]) + self.state_tokens
        return torch.stack([logits[request] for request in step.requests])

    def _without_ended(self, batch: _Batch, running: set[Request]) -> _Batch | None:
        kept = [at for at, row in enumerate(batch.rows) if row.request in running]
        if len(kept) == len(batch.rows):
            return batch
        for at, row in enumerate(batch.rows):
            if row.request not in running and row.epoch == self._epoch and self._can.resumes:
                saved = _Saved(_part(batch, [at]).cache, None, [*row.request.routes])
                self._saved.setdefault(tuple(row.request.ids[: row.length]), saved)
        return _part(batch, kept) if kept else None

    def _decode(self, batch: _Batch, step: StateStep) -> dict[Request, Tensor]:
        ids, lengths = [row.request.ids[-1:] for row in batch.rows], [row.length for row in batch.rows]
        logits, batch.cache = self._run(ids, lengths, batch.cache, [row.shift for row in batch.rows])
        batch.rows = [row._replace(length=row.length + 1) for row in batch.rows]
        step.computed += len(ids)
        for at, row in enumerate(batch.rows if self._model.records_routes else ()):
            row.request.note_routes(self._model.routes[at])
        return {row.request: own for row, own in zip(batch.rows, logits, strict=True)}

    def _prefill(self, ids: tuple[int, ...], step: StateStep) -> tuple[Any, Tensor, list[Experts]]:
        """The state after these ids, the next token's logits, and any routes as one piece.

        It goes on from the longest saved prefix.
        """
        if (same := self._saved.get(ids)) is not None and same.logits is not None:
            self._saved.move_to_end(ids)
            return same.cache, same.logits, same.routes
        prefixes = (own for own in self._saved if len(own) < len(ids) and own == ids[: len(own)])
        known = max(prefixes, key=len, default=()) if self._can.resumes else ()
        cache, size = states.fork(self._saved[known].cache) if known else None, PREFILL_TOKENS
        routes = [*self._saved[known].routes] if known else []
        start, size = len(known), size if self._can.resumes else len(ids)
        while start < len(ids):
            stop = start + size
            while stop < len(ids) and ids[stop] >= FIRST_PICTURE_ID:  # a picture's tokens may see each other
                stop += 1
            logits, cache = self._run([ids[start:stop]], [start], cache, [self._model.sight.shift(ids[:start])])
            start = stop
            routes += [self._model.routes[0]] if self._model.records_routes else []
        routes = [np.concatenate(routes)] if routes else []
        step.computed += len(ids) - len(known)
        if self._can.decodes:
            self._saved[ids] = _Saved(cache, logits[0], routes)
        return cache, logits[0], routes

    def _run(
        self, rows: Sequence[Sequence[int]], lengths: Sequence[int], cache: Any, shifts: Sequence[int] = (0,)
    ) -> tuple[Tensor, Any]:
        """Runs rows of ids that follow `lengths` others in the cache. Returns each row's last logits, and the cache."""
        ids, before, shifted = (torch.tensor(each, device=self._model.device) for each in (rows, lengths, shifts))
        keywords: dict[str, Any] = {"cache": cache, "use_cache": self._can.decodes}
        if self._takes_positions and cache is not None:
            keywords["position_ids"] = (before + shifted)[:, None] + torch.arange(ids.shape[1], device=ids.device)
        if min(lengths) < (longest := max(lengths)):
            columns = torch.arange(longest + ids.shape[1], device=ids.device)
            keywords["attention_mask"] = (columns >= longest - before[:, None]).long()
        shown = None
        if max(rows[0]) >= FIRST_PICTURE_ID:  # only a prefill has any, and that is one row
            shown = Shown(rows, lengths[0] + shifts[0] + torch.arange(len(rows[0]))[None], lengths[0])
        logits, cache = self._model.logits(ids, 1, shown, **keywords)
        if cache is None and self._can.decodes:
            raise NotImplementedError("it returns no cache")
        return logits[:, 0], cache


def _part(batch: _Batch, rows: list[int]) -> _Batch:
    part = _Batch(states.select(batch.cache, rows), [batch.rows[at] for at in rows])
    part.cache = states.trim(part.cache, batch.length, part.length)
    return part
