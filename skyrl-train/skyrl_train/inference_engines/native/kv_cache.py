"""The memory behind the slots of the prefix cache."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from skyrl_train.error import ConfigError
from skyrl_train.inference_engines.native.prefix_cache import PADDING_SLOT, RESERVED_SLOTS

CPU_CACHE_BYTES = 2 * 2**30

type LayerCache = Float[Tensor, "slots 2 kv_heads dim"]


def _token_shape(config: Any) -> tuple[int, int, int]:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2, config.num_key_value_heads, head_dim


def kv_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    return config.num_hidden_layers * torch.Size(_token_shape(config)).numel() * dtype.itemsize


def default_kv_tokens(config: Any, gpu_bytes: float | None, dtype: torch.dtype) -> int:
    """`gpu_bytes` is None on a CPU."""
    size = CPU_CACHE_BYTES if gpu_bytes is None else int(gpu_bytes) // 5
    return min(size // kv_bytes_per_token(config, dtype), 2**22)


class KVCache:
    """On a CPU it grows with use, a layer at a time, so that it fits in memory that the learner has just freed.

    On a GPU it takes all at once, so that a cache which is too large fails at the start.
    """

    def __init__(self, config: Any, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self._config, self._limit = config, tokens + RESERVED_SLOTS
        self.like = torch.zeros((PADDING_SLOT + 1, *_token_shape(config)), device=device, dtype=dtype)
        self.release()
        self.reserve(RESERVED_SLOTS)

    def reserve(self, slots: int) -> None:
        size = min(self._limit, slots * 3 // 2) if self.like.is_cpu else self._limit
        try:
            for index, old in enumerate(self.layers):
                if len(old) < slots:
                    self.layers[index] = old.new_empty((size, *old.shape[1:]))
                    self.layers[index][: len(old)] = old
        except RuntimeError as error:
            wanted = size * kv_bytes_per_token(self._config, self.like.dtype) / 1e9
            raise ConfigError(f"no memory for {wanted:.1f} GB of KV cache; lower generator.kv_cache_tokens") from error

    def release(self) -> None:
        self.layers: list[LayerCache] = [self.like] * self._config.num_hidden_layers
