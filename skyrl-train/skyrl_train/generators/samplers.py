"""Wraps a sampler, to make a batch repeatable and to measure how long the engine had work."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from skyrl_gym.rollout import Sample, Sampler, SamplingParams


class Lockstep:
    """Sends a batch's requests in waves, so that a run can be repeated exactly.

    It holds each request until every unfinished episode has made one, then passes them on in the episodes' order.

    A token's last bits depend on what it is batched with, and so, now and then, does the token drawn next. In waves,
    the engine's batches are the same in every run.
    """

    def __init__(self, sampler: Sampler, episodes: int) -> None:
        self._sampler, self._unfinished = sampler, episodes
        self._gates: dict[int, asyncio.Future[None]] = {}

    def sampler_for(self, episode: int) -> Sampler:
        return _Seat(self, episode)

    def finish(self) -> None:
        """Stops waiting for one episode. Each episode calls this once, when it ends."""
        self._unfinished -= 1
        self._open_if_all_wait()

    async def sample(self, episode: int, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        gate = self._gates[episode] = asyncio.get_running_loop().create_future()
        # Not at once: the last to arrive must be waiting too, or it would go first.
        asyncio.get_running_loop().call_soon(self._open_if_all_wait)
        try:
            await gate
        finally:
            self._gates.pop(episode, None)
        return await self._sampler.sample(prompt_ids, params)

    def _open_if_all_wait(self) -> None:
        if len(self._gates) == self._unfinished:
            for _, gate in sorted(self._gates.items()):
                if not gate.done():
                    gate.set_result(None)
            self._gates.clear()


@dataclass(frozen=True)
class _Seat:
    lockstep: Lockstep
    episode: int

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        return await self.lockstep.sample(self.episode, prompt_ids, params)


class Occupancy:
    """Counts the time in which at least one job was open. Each job is a `with` block."""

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
