"""Choosing what the next forward pass computes."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skyrl_train.inference_engines.native.prefix_cache import RESERVED_SLOTS, ROOT, PrefixCache
from skyrl_train.inference_engines.native.request import Request

PREFILL_TOKENS = 2048  # a step admits no further request once it has this many prompt tokens to compute


class Span(NamedTuple):
    """Tokens to run, which end a sequence whose KV is in `slots`."""

    ids: list[int]
    slots: NDArray[np.int64]
    cached: bool = False  # its KV is there already, and it runs only for its logits


@dataclass
class Step:
    """Every request runs its last token, which gives its logits. A new one also runs what no other has before it."""

    prefills: list[Span] = field(default_factory=list)
    decodes: list[Span] = field(default_factory=list)  # one token each; requests with equal ids share one
    requests: list[Request] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # each request's index in `decodes`
    _row_of_slot: dict[int, int] = field(default_factory=dict)

    def add(self, request: Request, cached: bool) -> None:
        slots = request.slots[: request.held]
        row = self._row_of_slot.setdefault(int(slots[-1]), len(self.decodes))
        if row == len(self.decodes):
            self.decodes.append(Span(request.ids[-1:], slots, cached))
        self.requests.append(request)
        self.rows.append(row)

    @property
    def prefill_tokens(self) -> int:
        return sum(len(span.ids) for span in self.prefills)

    @property
    def slots_used(self) -> int:
        """All that it reads or writes are below this."""
        return max(RESERVED_SLOTS, *(int(span.slots.max()) + 1 for span in (*self.prefills, *self.decodes)))


class Scheduler:
    """First come, first served. When the cache is full, the newest request gives way and is computed again later."""

    def __init__(self, kv_tokens: int, max_running: int) -> None:
        self.cache = PrefixCache(kv_tokens)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._max_running = max_running

    def schedule(self) -> Step:
        step = Step()
        while len(step.requests) < len(self.running):
            if self.cache.available:
                request = self.running[len(step.requests)]
                step.add(request, cached=self._extend(request))
            else:
                self.waiting.appendleft(self.running.pop())
                self._release(self.waiting[0])
        while self.waiting and len(self.running) < self._max_running and step.prefill_tokens < PREFILL_TOKENS:
            if not self._admit(self.waiting[0], step):
                break
            self.running.append(self.waiting.popleft())
        return step

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def forget_prefixes(self) -> None:
        self.cache.forget()
        for request in self.running:
            request.stale = True

    def _admit(self, request: Request, step: Step) -> bool:
        known = self.cache.match(request.ids)
        needed = len(request.ids) - sum(map(self.cache.is_held, known))
        if needed + len(self.running) > self.cache.available:  # leaves the others room for their next token
            return False
        known = known[: len(request.ids) - 1]
        for slot in known:
            self.cache.hold(slot)
        request.slots[: len(known)], request.held, request.stale = known, len(known), False
        if new := request.ids[len(known) : -1]:
            for _ in new:
                self._extend(request)
            step.prefills.append(Span(new, request.slots[: request.held]))
        step.add(request, cached=self._extend(request))
        return True

    def _extend(self, request: Request) -> bool:
        """Gives the request's next id a slot. Returns whether that was in the cache."""
        key = (int(request.slots[request.held - 1]) if request.held else ROOT, request.ids[request.held])
        found = None if request.stale else self.cache.find(*key)
        if found is not None:
            self.cache.hold(found)
        request.slots[request.held] = self.cache.allocate(None if request.stale else key) if found is None else found
        request.held += 1
        return found is not None

    def _release(self, request: Request) -> None:
        self.cache.release(request.slots[: request.held].tolist())
        request.held = 0
