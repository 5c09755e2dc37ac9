"""Measuring for how long something had work."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from skyrl_gym.rollout import Sample, Sampler, SamplingParams


class Occupancy:
    """Each job is a `with` block. It counts the time in which at least one was open."""

    def __init__(self) -> None:
        self._open, self._since, self._seconds = 0, 0.0, 0.0

    @property
    def seconds(self) -> float:
        return self._seconds + (asyncio.get_running_loop().time() - self._since if self._open else 0.0)

    def __enter__(self) -> None:
        if not self._open:
            self._since = asyncio.get_running_loop().time()
        self._open += 1

    def __exit__(self, *exception: object) -> None:
        if self._open == 1:
            self._seconds = self.seconds
        self._open -= 1


@dataclass(frozen=True)
class Metered:
    sampler: Sampler
    requests: Occupancy

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        with self.requests:
            return await self.sampler.sample(prompt_ids, params)
