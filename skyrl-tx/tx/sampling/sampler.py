"""Decodes the samples of many groups together. They join and leave between any two steps."""

from collections import deque

import jax
import numpy as np
from jax import Array

from tx.buckets import power_of_two
from tx.error import TxError
from tx.layers.linear import Lora, Routing
from tx.models.adapter import Adapter
from tx.models.decoder import LayerCache, Model, Places
from tx.models.slots import Slots
from tx.sampling.cache import Cache
from tx.sampling.choice import Choice, Rules, choose
from tx.sampling.group import Decode, Group, Sample
from tx.sampling.params import SampleParams
from tx.sampling.prompts import Prompts
from tx.settings import ComputeSettings

IDLE = SampleParams(max_tokens=1, seed=0)
AHEAD = 128  # tokens; the cache is made for at least so many more, and doubles when it is full


class Sampler:
    def __init__(self, model: Model, decode: Decode, settings: ComputeSettings) -> None:
        self._model, self._decode, self._settings = model, decode, settings
        self.prompts = Prompts(model, settings.sample_cache_tokens // 8)
        self._running: dict[int, Sample] = {}  # by row of the cache
        self._parked: deque[Sample] = deque()
        self._cache: Cache | None = None
        self._slots = Slots(model, [])

    def __len__(self) -> int:
        return len(self._running) + len(self._parked)

    def admit(self, group: Group) -> bool:
        """Starts the group's next sample, unless there is no room. A group that fails has its `error` set."""
        sample = Sample(group, self._decode)
        if self._parked or not self._fit([*self._running.values(), sample]):
            return False
        try:
            self._start(sample)
        except Exception as error:
            group.error = error
        if not group.waiting:
            group.prefill = None
        return True

    def step(self) -> None:
        """Decodes one token for each running sample."""
        self._running = {row: sample for row, sample in self._running.items() if not sample.finished}  # cancelled
        self._share_room()
        try:
            choices = self._choose() if self._running else {}
        except Exception as error:
            for sample in self._running.values():
                sample.group.error = error
        else:
            for row, sample in self._running.items():
                try:
                    sample.extend(choices[row])
                except TxError as error:
                    sample.group.error = error
        self._running = {row: sample for row, sample in self._running.items() if not sample.finished}
        if not self._running:
            self._cache = None

    def _fit(self, samples: list[Sample]) -> bool:
        """Whether these samples can run together within the limits on sequences, adapters and cache size.

        It counts the room that they need soon, since most stop long before `max_tokens`. One sample alone always fits.
        """
        return len(samples) <= 1 or (
            len(samples) <= self._settings.sample_max_num_sequences
            and len({each.group.adapter for each in samples} - {None}) <= self._settings.max_lora_adapters
            and power_of_two(len(samples)) * _length_for(samples) <= self._settings.sample_cache_tokens
        )

    def _share_room(self) -> None:
        """Preempts the newest samples when the cache is outgrown, and resumes them once there is room.

        A preempted sample gives up its row, and its keys and values are computed again.
        """
        while not self._fit(list(self._running.values())):
            self._parked.appendleft(self._running.popitem()[1])
        while self._parked and self._fit([*self._running.values(), self._parked[0]]):
            if not (sample := self._parked.popleft()).finished:
                so_far = np.array([*sample.group.prompt, *sample.tokens[:-1]], np.int32)
                try:
                    self._seat(sample, self.prompts.prefill(sample.group.adapter, so_far).cache)
                except Exception as error:
                    sample.group.error = error

    def _start(self, sample: Sample) -> None:
        group, params = sample.group, sample.group.params
        if group.prefill is None:
            group.prefill = self.prompts.prefill(group.adapter, group.prompt)
            if params.scored_prompt_tokens or params.topk_prompt_logprobs:
                wanted = (params.scored_prompt_tokens, params.topk_prompt_logprobs)
                group.prompt_scores = self.prompts.score(group.adapter, group.prompt, group.prefill.hidden, *wanted)
            if group.targets is not None:
                group.prompt_scores |= self.prompts.score_targets(group.adapter, group.prefill.hidden, group.targets)
        group.samples.append(sample)
        choice = jax.device_get(choose(group.prefill.next_logits, Rules.of([params], sample.uniforms()[None])))
        sample.extend(Choice(*(each[0] for each in choice)))
        if not sample.finished:
            self._seat(sample, group.prefill.cache)

    def _seat(self, sample: Sample, prompt: list[LayerCache]) -> None:
        cache = self._size_cache([*self._running.values(), sample], prompt)
        row = next(row for row in range(cache.rows) if row not in self._running)
        cache.write(row, prompt)
        self._running[row] = sample

    def _size_cache(self, samples: list[Sample], like: list[LayerCache] | None = None) -> Cache:
        """Returns a cache that fits `samples`, growing it if need be.

        Before a step, also shrinks it if half is idle.
        """
        needed = max(sample.position + 1 for sample in samples)
        rows, length, cache = power_of_two(len(samples)), _length_for(samples), self._cache
        if like is not None:  # one is joining: make room for the rest of its group, as far as that is allowed
            limit = min(self._settings.sample_max_num_sequences, self._settings.sample_cache_tokens // (2 * length))
            rows = max(rows, power_of_two(min(len(samples) + samples[-1].group.waiting, max(limit, 1))))
        if cache is None:
            assert like is not None
            cache = self._cache = Cache(like, rows, length)
        elif len(samples) > cache.rows or needed > cache.length or like is None and _too_roomy(cache, rows, length):
            cache.resize(list(self._running), rows, length)
            self._running = dict(enumerate(self._running.values()))
        return cache

    def _choose(self) -> dict[int, Choice]:
        """Runs one decoding step, and returns the next token of each row of the cache."""
        cache, model = self._size_cache(list(self._running.values())), self._model
        adapters: set[Adapter] = {each.group.adapter for each in self._running.values() if each.group.adapter}
        if not adapters <= set(self._slots.adapters) or 2 * len(adapters) <= len(self._slots.adapters) > 0:
            self._slots = Slots(model, list(adapters))
        table = np.zeros((3, cache.rows), np.int32)  # an idle row computes a token that nobody reads
        params, uniforms = [IDLE] * cache.rows, np.zeros((cache.rows, 2), np.float32)
        for row, sample in self._running.items():
            table[:, row] = sample.tokens[-1], sample.position, self._slots.slot_of(sample.group.adapter)
            params[row], uniforms[row] = sample.group.params, sample.uniforms()
        order = np.argsort(table[2], kind="stable").astype(np.int32)
        inputs = (table[0, order], Places(*table[1:, order], self._slots.scales), order)  # type: ignore[call-arg]
        tokens, places, rows = jax.device_put(inputs, model.devices.everywhere)
        lora, rules = [*self._slots.layers, self._slots.head], Rules.of([params[row] for row in order], uniforms[order])
        chosen = jax.device_get(decode_step(model, lora, cache.layers, tokens, places, rows, rules))
        return dict(zip(order.tolist(), map(Choice, *chosen), strict=True))


def decode_step(
    model: Model, lora: list[Lora], cache: list[LayerCache], tokens: Array, places: Places, rows: Array, rules: Rules
) -> Choice:
    """Does all of a step's work on the device, from the last tokens to the next. The head's adapters come last."""
    x = model.decode(model.embed(tokens), lora[:-1], places, cache, rows)
    return choose(model.logits(x, lora[-1], Routing(places.slots, places.scales)), rules)


def _length_for(samples: list[Sample]) -> int:
    ends = (min(len(each.group.prompt) + each.group.params.max_tokens, each.position + AHEAD) for each in samples)
    return power_of_two(max(ends), 64)


def _too_roomy(cache: Cache, rows: int, length: int) -> bool:
    """Whether shrinking the cache to `rows` by `length` would pay.

    Under eight rows, a step costs the same, and is not worth another compilation.
    """
    return max(rows, 8) * length < max(cache.rows, 8) * cache.length
