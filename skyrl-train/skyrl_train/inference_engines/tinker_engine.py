"""An engine that samples a Tinker server's snapshots of the learner's adapter."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from skyrl_gym.rollout import ChatFormat, Sample, SamplingParams
from skyrl_train.models.tinker_service import TinkerService


class TinkerEngine:
    def __init__(self, service: TinkerService, training_client: Callable[[], Any], chat: ChatFormat) -> None:
        self._service, self._training_client, self._chat = service, training_client, chat
        self.computed_tokens, self.end_ids = 0, tuple(chat.end_ids)
        self._snapshot: Any = None
        self._version = 0

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        sdk, version = self._service.sdk, self._version
        asked = sdk.SamplingParams(
            max_tokens=params.max_tokens,
            seed=params.seed,
            stop=list(params.stop_token_ids),
            temperature=params.temperature,
            top_k=params.top_k or -1,
            top_p=params.top_p,
        )
        with self._service.asking("sample"):
            (reply,) = (await self._snapshot.sample(sdk.ModelInput.from_ints(list(prompt_ids)), 1, asked)).sequences
        self.computed_tokens += len(prompt_ids) + len(reply.tokens) - 1
        sample = Sample(reply.tokens, reply.logprobs, [version] * len(reply.tokens), reply.stop_reason)
        return self._chat.cut_at_stop(sample, params.stop)  # a request takes stop ids or stop strings, not both

    async def update_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        with self._service.asking("copy the adapter for sampling"):
            saving = self._training_client().save_weights_and_get_sampling_client()
            self._snapshot, self._version = await asyncio.wait_for(saving, self._service.timeout), version

    async def sleep(self) -> None:
        """Does nothing, since its memory is the server's."""

    async def reset_prefix_cache(self) -> None:
        """Does nothing, since its cache is the server's."""
