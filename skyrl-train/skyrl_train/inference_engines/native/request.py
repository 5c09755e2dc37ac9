"""One reply in the making."""

import random
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from skyrl_gym.rollout import Sample, SamplingParams

type Detokenize = Callable[[Sequence[int]], str]


class Request:
    def __init__(self, prompt_ids: Sequence[int], params: SamplingParams) -> None:
        self.params = params
        self.ids = list(prompt_ids)  # the prompt, then the reply so far
        self.random = random.Random(params.seed)
        self.stop_reason: Literal["stop", "length"] | None = None
        self.slots = np.zeros(len(self.ids) + params.max_tokens, dtype=np.int64)  # where each id's KV is
        self.held = 0  # how many of the slots are in use
        self.stale = False  # whether its KV comes from older weights
        self.on_token: Callable[[], None] | None = None
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        # A token is at least one byte. The spare ones take the damage of decoding from the middle of a character.
        self._stop_window = max((len(stop.encode()) for stop in params.stop), default=0) + 4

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

    def _completes_stop_string(self, detokenize: Detokenize) -> bool:
        if not self.params.stop:
            return False
        tail = detokenize(self.ids[-min(self._stop_window, len(self._logprobs)) :])
        return any(stop in tail for stop in self.params.stop)
