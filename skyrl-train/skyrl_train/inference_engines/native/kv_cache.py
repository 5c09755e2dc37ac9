"""Holds the KV cache: which token's keys and values are in which slot, and the memory behind the slots."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from skyrl_train.error import ConfigError
from skyrl_train.models.anatomy import attention_heads, text_config
from skyrl_train.packing import Experts

PADDING_SLOT = 0  # always zeros
SCRATCH_SLOT = 1  # written, never read
RESERVED_SLOTS = 2
ROOT = -1  # the parent of a sequence's first token

CPU_CACHE_BYTES = 2 * 2**30

type LayerCache = Float[Tensor, "slots 2 kv_heads dim"]


class PrefixCache:
    """Hands out the KV cache's slots, and finds those of a cached prefix.

    It is a trie with one slot a token, over a fixed number of slots.

    Slots that no request holds stay findable until they are needed, oldest first. Whoever holds a slot holds its
    ancestors and releases them last, so a slot is always evicted before its parent.
    """

    def __init__(self, capacity: int) -> None:
        self._end = capacity + RESERVED_SLOTS
        self._untouched = RESERVED_SLOTS  # slots from here on were never used, and on a CPU take no memory
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders: dict[int, int] = {}
        self._slot_of: dict[tuple[int, int], int] = {}  # by parent slot and token
        self._key_of: dict[int, tuple[int, int]] = {}

    @property
    def available(self) -> int:
        return self._end - RESERVED_SLOTS - len(self._holders)

    def find(self, parent: int, token: int) -> int | None:
        return self._slot_of.get((parent, token))

    def match(self, ids: Sequence[int]) -> list[int]:
        """The slots of the longest cached prefix."""
        slots: list[int] = []
        for token in ids:
            if (slot := self.find(slots[-1] if slots else ROOT, token)) is None:
                break
            slots.append(slot)
        return slots

    def is_held(self, slot: int) -> bool:
        return slot in self._holders

    def hold(self, slot: int) -> None:
        self._idle.pop(slot, None)
        self._holders[slot] = self._holders.get(slot, 0) + 1

    def allocate(self, key: tuple[int, int] | None) -> int:
        """Holds a new slot. With a key, a parent slot and a token, others can find it."""
        if self._free:
            slot = self._free.pop()
        elif self._untouched < self._end:
            slot, self._untouched = self._untouched, self._untouched + 1
        else:
            slot, _ = self._idle.popitem(last=False)
            del self._slot_of[self._key_of.pop(slot)]
        if key is not None:
            self._slot_of[key], self._key_of[slot] = slot, key
        self._holders[slot] = 1
        return slot

    def release(self, slots: Sequence[int]) -> None:
        """Lets go of one sequence's slots, given from its first token to its last."""
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                del self._holders[slot]
                if slot in self._key_of:
                    self._idle[slot] = None
                else:
                    self._free.append(slot)

    def forget(self) -> None:
        """Makes every slot unfindable. Held ones stay with their holders."""
        self._free += self._idle
        self._idle.clear()
        self._slot_of.clear()
        self._key_of.clear()


def kv_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """A model without attention is counted as if it had one layer of it, so that tokens can measure its state too."""
    numbers = sum(2 * heads.keys * heads.size for heads in attention_heads(config))
    return (numbers or 2 * text_config(config).hidden_size) * dtype.itemsize


def default_kv_tokens(config: Any, gpu_bytes: float | None, dtype: torch.dtype) -> int:
    """How many tokens the KV cache holds by default. `gpu_bytes` is None on a CPU."""
    size = CPU_CACHE_BYTES if gpu_bytes is None else int(gpu_bytes) // 5
    return min(size // kv_bytes_per_token(config, dtype), 2**22)


class KVCache:
    """The memory for every layer's keys and values.

    On a CPU it grows with use, a layer at a time, so that it fits in memory that the learner has just freed.

    On a GPU it takes all at once, so that a cache which is too large fails at the first step.
    """

    def __init__(self, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self._tokens, self.like = tokens, torch.empty(0, device=device, dtype=dtype)
        self.layers: list[LayerCache] = []
        self._routes: Experts | None = None

    def layer(self, index: int, heads: tuple[int, int], slots: int) -> LayerCache:
        """A layer's memory, with at least `slots`. `heads` are the number and the size of its key heads."""
        if index == len(self.layers):
            self.layers.append(self.like.new_zeros(PADDING_SLOT + 1, 2, *heads))
        if len(old := self.layers[index]) < slots:
            limit = self._tokens + RESERVED_SLOTS
            try:
                self.layers[index] = old.new_empty(min(limit, slots * 3 // 2) if old.is_cpu else limit, 2, *heads)
            except RuntimeError as error:
                raise ConfigError(
                    f"no memory for a KV cache of {self._tokens} tokens; lower generator.kv_cache_tokens"
                ) from error
            self.layers[index][: len(old)] = old
        return self.layers[index]

    def routes(self, shape: Sequence[int]) -> Experts:
        """The experts of each slot's token, kept on the host. `shape` is that of one token's."""
        if self._routes is None:
            self._routes = np.empty((self._tokens + RESERVED_SLOTS, *shape), np.int16)
        return self._routes

    def release(self) -> None:
        self.layers = []
