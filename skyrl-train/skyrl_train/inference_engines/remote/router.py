"""Spreads requests over several engines, keeps a prompt on the one that has it cached, and outlasts their deaths."""

import asyncio
import contextlib
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skyrl_gym.rollout import Sample, SamplingParams, derive_seed
from skyrl_train.error import EnginesLost, Error
from skyrl_train.inference_engines.remote.client import Client, EngineBusy, EngineFault, Refusal
from skyrl_train.inference_engines.traces import joined
from skyrl_train.weight_sync.base import Receiver

logger = logging.getLogger(__name__)

WATCH_SECONDS = 2.0

type Ended = Callable[[], str | None]  # how its process ended, if we launched it and it has

MAX_PROMPTS = 2**17
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

MAX_FAULTS = 3  # of one request, on engines that are alive
BUSY_SECONDS = 0.2
READMIT_SECONDS = 3.0
FIRST_PART, LARGEST_PART = 8, 256  # tokens of a streamed reply


class Replica:
    def __init__(self, client: Client, ended: Ended, connections: int) -> None:
        self.client, self.ended = client, ended
        self.lost: str | None = None  # why
        self.current = True  # whether it has had the last sync
        self.load = 0  # requests, sent or waiting to be
        self.connections = asyncio.Semaphore(connections)
        self._calls: set[asyncio.Future[Any]] = set()
        self._watcher: asyncio.Task[None] | None = None

    @property
    def usable(self) -> bool:
        return self.lost is None and self.current

    def drop(self, why: str) -> None:
        if self.lost is None:
            self.lost, self.current = f"{self.client.url}: {self.ended() or why}", False
            logger.warning("lost the engine at %s", self.lost)
        for call in self._calls:
            call.cancel()

    async def watched[Result](self, work: Awaitable[Result]) -> Result:
        """Awaits a call to the engine, and raises `EngineFault` as soon as the engine is lost.

        One that hangs, or vanishes, closes no socket.
        """
        self._calls.add(call := asyncio.ensure_future(work))
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            return await call
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            raise EngineFault("was lost") from None
        finally:
            self._calls.discard(call)

    async def probe(self) -> None:
        """Pings the engine, and drops it unless it answers."""
        try:
            await self.client.ping()
        except Error as error:
            self.drop(str(error))

    async def _watch(self) -> None:
        while self._calls:
            await asyncio.sleep(WATCH_SECONDS)
            if self._calls:
                await self.probe()


class Affinity[Engine]:
    """Remembers which engine had which prompt, so that related requests find it cached.

    The episodes of a group begin with the same prompt, and a later turn's prompt begins with an earlier one's.

    Only whole prompts count, or a common system prompt would draw every request to one engine. A wrong match costs
    time and nothing else.
    """

    def __init__(self) -> None:
        self._homes: OrderedDict[int, Engine] = OrderedDict()

    def find(self, ids: Sequence[int]) -> Engine | None:
        """The engine that had the longest prompt with which this one begins."""
        return next(filter(None, map(self._homes.get, reversed(_prefix_hashes(ids).tolist()))), None)

    def remember(self, ids: Sequence[int], engine: Engine) -> None:
        key = int(_prefix_hashes(ids)[-1])
        self._homes[key] = engine
        self._homes.move_to_end(key)
        if len(self._homes) > MAX_PROMPTS:
            self._homes.popitem(last=False)

    def forget(self) -> None:
        self._homes.clear()


def _prefix_hashes(ids: Sequence[int]) -> np.ndarray:
    powers = np.full(len(ids), _MULTIPLIER).cumprod()
    return ((np.array(ids, np.int64) + 1).view(np.uint64) * powers).cumsum()


class Router:
    """Spreads requests over several engines.

    It is an `InferenceEngine`, and the `Fleet` of a weight sync. Each engine decodes `capacity` replies at once.
    """

    def __init__(self, replicas: Sequence[Replica], end_ids: Sequence[int], capacity: int, sleeps: bool) -> None:
        self._replicas, self._capacity, self._sleeps = list(replicas), capacity, sleeps
        self.end_ids = tuple(end_ids)
        self.computed_elsewhere = 0  # tokens, as the routers of environment workers report them
        self._affinity = Affinity[Replica]()
        self.version = 0  # that every usable engine has

    @property
    def urls(self) -> list[str]:
        """The URLs of the engines that are alive and have the newest weights."""
        return [replica.client.url for replica in self._replicas if replica.usable]

    @property
    def computed_tokens(self) -> int:
        return self.computed_elsewhere + sum(replica.client.computed_tokens for replica in self._replicas)

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        if not prompt_ids:
            raise Error("a prompt needs at least one id")
        failed: list[Replica] = []
        while True:
            replica, version = self._choose(prompt_ids, failed), self.version
            try:
                sample = await self._sample_on(replica, prompt_ids, params)
            except Refusal as error:
                raise Error(f"the engine at {replica.client.url} {error}") from error
            except EngineBusy:
                await asyncio.sleep(BUSY_SECONDS)
            except EngineFault as error:
                if replica.usable:
                    await replica.probe()
                failed += [replica] if replica.usable else []
                if len(failed) == MAX_FAULTS:
                    raise Error(f"the engine at {replica.client.url} {error}") from error
            else:
                if not sample.versions or sample.versions[0] >= min(version, self.version):
                    return sample
                replica.drop(f"it samples with version {sample.versions[0]}, not {version}, so it was started anew")

    async def sample_in_parts(
        self, prompt_ids: Sequence[int], params: SamplingParams, on_part: Callable[[Sample], None]
    ) -> Sample:
        """Samples a reply in requests that double in length, and gives each one's tokens to `on_part`.

        A later request finds its prompt cached. If an engine dies, another goes on from what was already given out.
        A server would miss a stop string that spans two requests, so a reply with any comes in one part.
        """
        whole, size = None, params.max_tokens if params.stop else FIRST_PART
        while True:
            ids: Sequence[int] = whole.ids if whole else []
            seed = derive_seed(params.seed, len(ids)) if ids and params.seed is not None else params.seed
            asked = replace(params, max_tokens=min(size, params.max_tokens - len(ids)), seed=seed)
            on_part(part := await self.sample([*prompt_ids, *ids], asked))
            whole = joined(whole, part) if whole else part
            if part.stop_reason == "stop" or len(part.ids) < size or len(whole.ids) == params.max_tokens:
                return whole
            size = min(2 * size, LARGEST_PART)

    async def sleep(self) -> None:
        if self._sleeps:
            await self.each(lambda engine: engine.sleep())

    async def reset_prefix_cache(self) -> None:
        await self.each(lambda engine: engine.reset_prefix_cache())
        self._affinity.forget()

    @property
    def receivers(self) -> list[Client]:
        return [replica.client for replica in self._replicas if replica.lost is None]

    def place_of(self, receiver: Receiver) -> int:
        return next(place for place, replica in enumerate(self._replicas) if replica.client is receiver)

    async def readmit(self) -> None:
        async def readmit(replica: Replica) -> None:
            with contextlib.suppress(Error, TimeoutError):
                await asyncio.wait_for(replica.client.check(), READMIT_SECONDS)
                logger.info("the engine at %s answers again", replica.client.url)
                replica.lost = None

        await asyncio.gather(*(readmit(replica) for replica in self._replicas if replica.lost and not replica.ended()))

    async def each(self, step: Callable[[Any], Awaitable[None]]) -> None:
        async def take_or_drop(replica: Replica) -> None:
            try:
                await replica.watched(step(replica.client))
            except Error as error:
                replica.drop(str(error))

        await asyncio.gather(*(take_or_drop(replica) for replica in self._replicas if replica.lost is None))
        if not self.receivers:
            raise self._none_left()

    def drop(self, receiver: Receiver, why: str) -> None:
        self._replicas[self.place_of(receiver)].drop(why)

    def published(self, version: int) -> None:
        self.version = version
        self._affinity.forget()
        for replica in self._replicas:
            replica.current = replica.lost is None

    def _choose(self, prompt_ids: Sequence[int], failed: Sequence[Replica]) -> Replica:
        if not (usable := [replica for replica in self._replicas if replica.usable]):
            raise self._none_left()
        if len(usable) == 1:
            return usable[0]
        chosen = min(usable, key=lambda replica: (failed.count(replica), replica.load))
        home = self._affinity.find(prompt_ids)
        # Computing a prompt again is better than queueing for one engine while another is half idle.
        if home and home.usable and home not in failed and not home.load >= self._capacity > 2 * chosen.load:
            chosen = home
        self._affinity.remember(prompt_ids, chosen)
        return chosen

    async def _sample_on(self, replica: Replica, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        replica.load += 1
        try:
            async with replica.connections:
                if not replica.usable:
                    raise EngineFault("was lost")
                return await replica.watched(replica.client.sample(prompt_ids, params))
        finally:
            replica.load -= 1

    def _none_left(self) -> Error:
        reasons = [replica.lost or f"{replica.client.url}: it awaits the next sync" for replica in self._replicas]
        return EnginesLost("no engine is left:\n" + "\n".join(reasons))
