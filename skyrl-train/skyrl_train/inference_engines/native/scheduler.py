"""Choosing what the next forward pass computes."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skyrl_gym.pictures import FIRST_PICTURE_ID
from skyrl_gym.rollout import Sample, SamplingParams
from skyrl_train.inference_engines.native.kv_cache import RESERVED_SLOTS, ROOT, SCRATCH_SLOT, PrefixCache
from skyrl_train.inference_engines.traces import NO_TRACES, Traces, traced
from skyrl_train.models.kept_products import NO_PREFIX, keys_after
from skyrl_train.packing import Experts, Support

type Detokenize = Callable[[Sequence[int]], str]

PREFILL_TOKENS = 2048  # a step admits no further request once it has this many prompt tokens to compute


class Request:
    def __init__(
        self, prompt_ids: Sequence[int], params: SamplingParams, traces: Traces = NO_TRACES, forced: Sequence[int] = ()
    ) -> None:
        """With `forced`, the reply is those ids, and only their logprobs are news."""
        self.params, self.traces, self._forced = params, traces.of(params), forced
        self.support: list[NDArray[np.int32]] = []
        self.routes: list[Experts] = []  # in pieces, of its first `routed` ids
        self.routed = 0
        self.ids = list(prompt_ids)  # the prompt, then the reply so far
        self.random = random.Random(params.seed)
        self.stop_reason: Literal["stop", "length"] | None = None
        self.slots = np.zeros(len(self.ids) + params.max_tokens, dtype=np.int64)  # where each id's KV is
        self.held = 0  # how many of the slots are in use
        self.stale = False  # whether its KV comes from older weights
        self.shift: int | None = None  # of its reply's positions, by its pictures, once the decoder has worked that out
        self.on_token: Callable[[], None] | None = None
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        # A token is at least one byte. The spare ones take the damage of decoding from the middle of a character.
        self._stop_window = max((len(stop.encode()) for stop in params.stop), default=0) + 4

    @property
    def forced_token(self) -> int | None:
        return self._forced[len(self._logprobs)] if self._forced else None

    def note_routes(self, last: Experts) -> None:
        """Takes the routes of its last ids. Those that it has already stay, since they are what it drew with."""
        self.routes.append(last[len(last) - (len(self.ids) - self.routed) :])
        self.routed = len(self.ids)

    def append(self, token: int, logprob: float, version: int, detokenize: Detokenize) -> None:
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._versions.append(version)
        if token in self.params.stop_token_ids or self._completes_stop_string(detokenize):
            self.stop_reason = "stop"
        elif len(self._logprobs) == self.params.max_tokens:
            self.stop_reason = "length"
        if self.on_token is not None:
            self.on_token()

    def result(self, start: int = 0) -> Sample:
        """The reply so far, from its token `start` on."""
        ids = self.ids[len(self.ids) - len(self._logprobs) + start :]
        return Sample(ids, self._logprobs[start:], self._versions[start:], self.stop_reason or "length")

    def traced_result(self) -> Sample:
        support = Support.of(self.support) if self.traces.support else None
        return traced(self.result(), support, np.concatenate(self.routes) if self.traces.routes else None)

    def _completes_stop_string(self, detokenize: Detokenize) -> bool:
        if not self.params.stop:
            return False
        tail = detokenize(self.ids[-min(self._stop_window, len(self._logprobs)) :])
        return any(stop in tail for stop in self.params.stop)


class Span(NamedTuple):
    """Tokens to run, which end a sequence whose KV is in `slots`."""

    ids: list[int]
    slots: NDArray[np.int64]
    cached: bool = False  # its KV is there already, and it runs only for its logits
    request: Request | None = None  # one that it is of


@dataclass
class Step:
    """What one forward pass computes.

    Every request runs its last token, which gives its logits. A new one also runs what no other has before it.
    """

    prefills: list[Span] = field(default_factory=list)
    decodes: list[Span] = field(default_factory=list)  # one token each; requests with equal ids share one
    requests: list[Request] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # each request's index in `decodes`
    _row_of_slot: dict[int, int] = field(default_factory=dict)

    def add(self, request: Request, cached: bool) -> None:
        slots = request.slots[: request.held]
        row = self._row_of_slot.setdefault(int(slots[-1]), len(self.decodes))
        if row == len(self.decodes):
            self.decodes.append(Span(request.ids[-1:], slots, cached, request))
        self.requests.append(request)
        self.rows.append(row)

    @property
    def prefill_tokens(self) -> int:
        return sum(len(span.ids) for span in self.prefills)

    @property
    def computed(self) -> int:
        return self.prefill_tokens + len(self.decodes)

    def inputs(self) -> list[list[int]]:
        """Each token's id, its position, and the slot for its KV."""
        ids: list[int] = []
        positions: list[int] = []
        writes: list[int] = []
        for span in (*self.prefills, *self.decodes):
            ids += span.ids
            positions += range(len(span.slots) - len(span.ids), len(span.slots))
            writes += [SCRATCH_SLOT] if span.cached else span.slots[-len(span.ids) :].tolist()
        return [ids, positions, writes]

    def keys(self, by_slot: dict[int, int]) -> list[int]:
        """Each token's key among the kept products. It notes them `by_slot`, for the tokens that follow."""
        keys: list[int] = []
        for span in (*self.prefills, *self.decodes):
            known = len(span.slots) - len(span.ids)
            keys += keys_after(by_slot.get(int(span.slots[known - 1]), NO_PREFIX) if known else NO_PREFIX, span.ids)
            by_slot.update(zip(span.slots[known:].tolist(), keys[-len(span.ids) :], strict=True))
        return keys

    def note_routes(self, routes: Experts, by_slot: Experts) -> None:
        """Keeps the routes of `inputs` with their slots, and gives each request all that it lacks, cached ones too."""
        slots = [span.slots[-len(span.ids) :] for span in (*self.prefills, *self.decodes)]
        by_slot[np.concatenate(slots)] = routes
        for request in self.requests:
            request.note_routes(by_slot[request.slots[request.routed : request.held]])

    @property
    def slots_used(self) -> int:
        """A bound on the slots: all that the step reads or writes are below it."""
        return max(RESERVED_SLOTS, *(int(span.slots.max()) + 1 for span in (*self.prefills, *self.decodes)))


class Scheduler:
    """Chooses the requests of each step, first come, first served.

    When the cache is full, the newest request gives way and is computed again later.
    """

    def __init__(self, kv_tokens: int, max_running: int) -> None:
        self.cache = PrefixCache(kv_tokens)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._kv_tokens, self._max_running = kv_tokens, max_running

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

    def reset(self) -> None:
        """Starts again from the first slot. No request may be running."""
        self.cache = PrefixCache(self._kv_tokens)

    def _admit(self, request: Request, step: Step) -> bool:
        known = self.cache.match(request.ids)
        needed = len(request.ids) - sum(map(self.cache.is_held, known))
        if needed + len(self.running) > self.cache.available:  # leaves the others room for their next token
            return False
        known = known[: len(request.ids) - 1]
        while known and request.ids[len(known) - 1] == request.ids[len(known)] >= FIRST_PICTURE_ID:
            known.pop()  # the cache has dropped a picture's end, and a picture is run whole
        for slot in known:
            self.cache.hold(slot)
        request.slots[: len(known)], request.held, request.stale = known, len(known), False
        if new := request.ids[len(known) : -1]:
            for _ in new:
                self._extend(request)
            step.prefills.append(Span(new, request.slots[: request.held], request=request))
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
