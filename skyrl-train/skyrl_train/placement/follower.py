"""The sampler of an environment worker."""

from collections.abc import Callable, Sequence

from skyrl_gym.rollout import Sample, SamplingParams
from skyrl_train.inference_engines.remote.router import Router


class Follower:
    """Uses the engines that the run's own router names, since only that knows which have the newest weights."""

    def __init__(self, connect: Callable[[Sequence[str]], Router], end_ids: Sequence[int]) -> None:
        self._connect, self.end_ids = connect, tuple(end_ids)
        self._router, self._given, self._version = connect([]), list[str](), 0
        self._counted = 0  # of the router's computed tokens

    def follow(self, urls: list[str], version: int) -> None:
        """An engine that this worker alone has lost is tried again at the next version."""
        if urls != self._given or version > self._version and self._router.urls != urls:
            self._counted -= self._router.computed_tokens
            self._router, self._given = self._connect(urls), urls
            self._router.published(self._version)
        if version > self._version:
            self._router.published(version)
            self._version = version

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        return await self._router.sample(prompt_ids, params)

    def take_computed(self) -> int:
        before, self._counted = self._counted, self._router.computed_tokens
        return self._counted - before
