"""Several engines as one."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from skyrl_gym.rollout import Sample, SamplingParams
from skyrl_train.error import Error
from skyrl_train.inference_engines.remote.affinity import Affinity
from skyrl_train.inference_engines.remote.client import Client
from skyrl_train.inference_engines.remote.connection import EngineBusy, EngineFault, Refusal
from skyrl_train.inference_engines.remote.member import Member
from skyrl_train.weight_sync.base import Receiver

logger = logging.getLogger(__name__)

MAX_FAULTS = 3  # of one request, on engines that are alive
BUSY_SECONDS = 0.2
READMIT_SECONDS = 3.0


class Router:
    """An `InferenceEngine`, and the `Fleet` of a weight sync. Each engine decodes `capacity` replies at once."""

    def __init__(self, members: Sequence[Member], end_ids: Sequence[int], capacity: int, sleeps: bool) -> None:
        self._members, self._capacity, self._sleeps = list(members), capacity, sleeps
        self.end_ids = tuple(end_ids)
        self.computed_elsewhere = 0  # tokens, as the routers of environment workers report them
        self._affinity = Affinity[Member]()
        self.version = 0  # that every usable engine has

    @property
    def urls(self) -> list[str]:
        """Of the engines that are alive and have the newest weights."""
        return [member.client.url for member in self._members if member.usable]

    @property
    def computed_tokens(self) -> int:
        return self.computed_elsewhere + sum(member.client.computed_tokens for member in self._members)

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        if not prompt_ids:
            raise Error("a prompt needs at least one id")
        failed: list[Member] = []
        while True:
            member, version = self._choose(prompt_ids, failed), self.version
            try:
                sample = await self._sample_on(member, prompt_ids, params)
            except Refusal as error:
                raise Error(f"the engine at {member.client.url} {error}") from error
            except EngineBusy:
                await asyncio.sleep(BUSY_SECONDS)
            except EngineFault as error:
                if member.usable:
                    await member.probe()
                failed += [member] if member.usable else []
                if len(failed) == MAX_FAULTS:
                    raise Error(f"the engine at {member.client.url} {error}") from error
            else:
                if not sample.versions or sample.versions[0] >= min(version, self.version):
                    return sample
                member.drop(f"it samples with version {sample.versions[0]}, not {version}, so it was started anew")

    async def sleep(self) -> None:
        if self._sleeps:
            await self.each(lambda engine: engine.sleep())

    async def reset_prefix_cache(self) -> None:
        await self.each(lambda engine: engine.reset_prefix_cache())
        self._affinity.forget()

    @property
    def receivers(self) -> list[Client]:
        return [member.client for member in self._members if member.lost is None]

    def place_of(self, receiver: Receiver) -> int:
        return next(place for place, member in enumerate(self._members) if member.client is receiver)

    async def readmit(self) -> None:
        async def readmit(member: Member) -> None:
            with contextlib.suppress(Error, TimeoutError):
                await asyncio.wait_for(member.client.check(), READMIT_SECONDS)
                logger.info("the engine at %s answers again", member.client.url)
                member.lost = None

        await asyncio.gather(*(readmit(member) for member in self._members if member.lost and not member.ended()))

    async def each(self, step: Callable[[Any], Awaitable[None]]) -> None:
        async def take_or_drop(member: Member) -> None:
            try:
                await member.watched(step(member.client))
            except Error as error:
                member.drop(str(error))

        await asyncio.gather(*(take_or_drop(member) for member in self._members if member.lost is None))
        if not self.receivers:
            raise self._none_left()

    def drop(self, receiver: Receiver, why: str) -> None:
        self._members[self.place_of(receiver)].drop(why)

    def published(self, version: int) -> None:
        self.version = version
        self._affinity.forget()
        for member in self._members:
            member.current = member.lost is None

    def _choose(self, prompt_ids: Sequence[int], failed: Sequence[Member]) -> Member:
        if not (usable := [member for member in self._members if member.usable]):
            raise self._none_left()
        if len(usable) == 1:
            return usable[0]
        chosen = min(usable, key=lambda member: (failed.count(member), member.load))
        home = self._affinity.find(prompt_ids)
        # Computing a prompt again is better than queueing for one engine while another is half idle.
        if home and home.usable and home not in failed and not home.load >= self._capacity > 2 * chosen.load:
            chosen = home
        self._affinity.remember(prompt_ids, chosen)
        return chosen

    async def _sample_on(self, member: Member, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        member.load += 1
        try:
            async with member.connections:
                if not member.usable:
                    raise EngineFault("was lost")
                return await member.watched(member.client.sample(prompt_ids, params))
        finally:
            member.load -= 1

    def _none_left(self) -> Error:
        reasons = [member.lost or f"{member.client.url}: it awaits the next sync" for member in self._members]
        return Error("no engine is left:\n" + "\n".join(reasons))
