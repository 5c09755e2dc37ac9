"""Defines the sampler, through which an episode calls a model: token ids in, token ids out."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int = 1024
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    stop: tuple[str, ...] = ()  # the reply ends with the token that completes one of these
    stop_token_ids: tuple[int, ...] = ()  # the reply ends with one of these; there are no implicit ones
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, not {self.max_tokens}")
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k must be at least 1, or None for no limit, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if isinstance(self.stop, str) or "" in self.stop:
            raise ValueError(f"stop must be a tuple of non-empty strings, not {self.stop!r}")


@dataclass(frozen=True)
class Sample:
    """One reply, with the token that stopped it.

    A logprob is `log_softmax(logits / temperature)` over the whole vocabulary, before top-k and top-p. Greedy
    sampling reports it at temperature 1.
    """

    ids: list[int]
    logprobs: list[float]
    versions: list[int]  # of the policy that drew each token
    stop_reason: Literal["stop", "length"]

    def __post_init__(self) -> None:
        if not len(self.ids) == len(self.logprobs) == len(self.versions):
            raise ValueError("a sample needs one logprob and one version for each id")


class Sampler(Protocol):
    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        """Continues `prompt_ids`. Cancelling the call frees what the request holds."""
        ...


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on the parts alone, in every process and on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
