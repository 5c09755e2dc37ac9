"""Has an engine's server score token sequences, as a teacher behind a URL does."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch

from skyrl_train.cancellation import run_blocking, stop
from skyrl_train.error import Error
from skyrl_train.inference_engines.remote.client import Client, EngineFault
from skyrl_train.inference_engines.remote.router import MAX_FAULTS, Replica
from skyrl_train.packing import TokenSequence

CONNECTIONS = 256
RETRY_SECONDS = 1.0


class ServerScorer:
    def __init__(self, client: Client, timeout: float) -> None:
        self._client, self._timeout = client, timeout

    def logprobs(self, paths: Sequence[TokenSequence], temperature: float) -> torch.Tensor:
        """The logprobs of all the sequences' targets, in order."""
        try:
            scores = run_blocking(asyncio.wait_for(self._score_all(paths, temperature), self._timeout))
        except TimeoutError:
            late = f"took over {self._timeout:g} s (generator.batch_timeout)"
            raise Error(f"the teacher at {self._client.url} {late}") from None
        except Error as error:
            raise Error(f"the teacher at {self._client.url} {error}") from error
        return torch.tensor([*itertools.chain(*scores)])

    async def _score_all(self, paths: Sequence[TokenSequence], temperature: float) -> list[list[float]]:
        replica = Replica(self._client, lambda: None, CONNECTIONS)
        scores: list[list[float]] = [[] for _ in paths]

        async def score(at: int) -> None:
            for faults in itertools.count(1):
                try:
                    async with replica.connections:
                        scores[at] = await replica.watched(self._client.score(paths[at], temperature))
                        return
                except EngineFault:
                    if faults == MAX_FAULTS or replica.lost:
                        raise
                    await asyncio.sleep(RETRY_SECONDS)

        async def score_group(first: int, *others: int) -> None:
            await score(first)  # so that the server has the prompt in its cache for the others
            await asyncio.gather(*map(score, others))

        groups = defaultdict(list)
        for at, path in enumerate(paths):
            groups[tuple(path.ids[: path.targets[0]])].append(at)
        tasks = [asyncio.create_task(score_group(*group)) for group in groups.values()]
        try:
            await asyncio.gather(*tasks)
        finally:
            await stop(tasks)
        return scores
