"""The samples of one prompt."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tx.error import TxError
from tx.models.adapter import Adapter
from tx.sampling.choice import Choice
from tx.sampling.params import STABILITY_TOKENS, SampleParams
from tx.sampling.prompts import DIVERGED, Prefill

type Decode = Callable[[list[int]], str]


class Group:
    def __init__(
        self, adapter: Adapter | None, prompt: np.ndarray, params: SampleParams, targets: np.ndarray | None = None
    ) -> None:
        self.adapter, self.prompt, self.params = adapter, prompt, params
        self.targets = targets  # tokens to score along the prompt
        self.samples: list[Sample] = []  # those that have begun
        self.prefill: Prefill | None = None  # held until the last has
        self.prompt_scores: dict[str, np.ndarray] = {}
        self.error: Exception | None = None

    @property
    def waiting(self) -> int:
        return 0 if self.error else self.params.num_samples - len(self.samples)

    @property
    def finished(self) -> bool:
        return not self.waiting and all(sample.finished for sample in self.samples)

    def tensors(self) -> dict[str, np.ndarray]:
        """Returns the group's results as arrays, with the samples concatenated."""
        tensors = {
            name: np.concatenate([np.array(sample.record[name]) for sample in self.samples])
            for name in self.samples[0].record
        }
        tensors["lengths"] = np.array([len(sample.tokens) for sample in self.samples], np.int32)
        tensors["stopped"] = np.array([sample.stopped for sample in self.samples])
        return tensors | self.prompt_scores


class Sample:
    def __init__(self, group: Group, decode: Decode) -> None:
        self.group, self._decode, self.stopped = group, decode, False
        self._random = np.random.default_rng([group.params.seed, len(group.samples)])
        self.tokens: list[int] = []
        self.record: dict[str, list[Any]] = defaultdict(list)  # an entry a token

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.tokens) == self.group.params.max_tokens or self.group.error is not None

    @property
    def position(self) -> int:
        """The position of the last token, which the cache does not hold yet."""
        return len(self.group.prompt) + len(self.tokens) - 1

    def uniforms(self) -> np.ndarray:
        """Returns the random numbers for the next token. They are the sample's own, whatever its batch."""
        return self._random.random(2, np.float32)

    def extend(self, choice: Choice) -> None:
        """Records the next token, and checks whether the sample stops.

        Logprobs are reported as the model gave them, which is how training will see them.
        """
        if not np.isfinite(choice.logprob):
            raise TxError(DIVERGED)
        params, token = self.group.params, int(choice.token)
        self.tokens.append(token)
        entry: dict[str, Any] = {"tokens": np.int32(token), "logprobs": choice.logprob}
        if top := params.topk_sample_logprobs:
            entry |= {"topk_ids": choice.top_ids[:top].copy(), "topk_logprobs": choice.top_logprobs[:top].copy()}
        if top := STABILITY_TOKENS * params.record_stability_info:
            entry |= {"head_ids": choice.top_ids[:top].copy(), "head": choice.top_shares[:top].copy()}
        for name, value in entry.items():
            self.record[name].append(value)
        self.stopped = token in params.stop_ids or self._ends_in_stop_string()

    def _ends_in_stop_string(self) -> bool:
        stops = self.group.params.stop_strings
        if not stops:
            return False
        # A token is at least a byte. One more is read, since a decoder may strip the space at the start of its text.
        text = self._decode(self.tokens[-1 - max(len(stop.encode()) for stop in stops) :])
        return any(stop in text for stop in stops)
