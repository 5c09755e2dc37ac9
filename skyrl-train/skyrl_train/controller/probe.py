"""Tokens of the current version to check the sampler on, for batches that hold few."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import torch

from skyrl_gym.rollout import Sample, Sampler, derive_seed
from skyrl_train.controller.cancelling import stop
from skyrl_train.controller.examples import ages_of
from skyrl_train.controller.groups import GroupSource
from skyrl_train.controller.player import TrainingGroup
from skyrl_train.error import TrainingError
from skyrl_train.learners.base import Example
from skyrl_train.packing.tree import Path

# Several short replies after nested contexts take few decoding steps, and one small tree.
CONTEXTS, REPLY_TOKENS = (4, 8, 12, 16), 3
ENOUGH = len(CONTEXTS) * REPLY_TOKENS
PATIENCE_SECONDS = 5.0  # an engine with a long queue is not waited for at every step
MAX_UNCHECKED_STEPS = 4  # in a row


class Probe:
    def __init__(self, engine: Sampler, source: GroupSource, timeout: float) -> None:
        self._engine, self._source, self._timeout = engine, source, timeout
        self._version, self._unchecked = 0, MAX_UNCHECKED_STEPS
        self._task: asyncio.Task[list[tuple[list[int], Sample]] | Exception] | None = None

    def start(self, version: int) -> None:
        """A request that is still queued keeps its place, as it will be served with these weights too."""
        self._version = version
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._sample())

    async def fresh_tokens(self, groups: Sequence[TrainingGroup], version: int) -> Example | None:
        """A reply of the batch if one will do, since that checks the generator too; or else the probe's."""
        if (example := _fresh_reply(groups, version)) is None:
            example = await self._own(version)
        self._unchecked = self._unchecked + 1 if example is None else 0
        return example

    async def close(self) -> None:
        await stop([self._task] if self._task else [])

    async def _own(self, version: int) -> Example | None:
        if self._task is None or self._version != version:
            self.start(version)
        assert self._task is not None
        overdue = self._unchecked >= MAX_UNCHECKED_STEPS
        await asyncio.wait([self._task], timeout=self._timeout if overdue else PATIENCE_SECONDS)
        late = TimeoutError(f"no reply within {self._timeout:g} s (generator.sample_timeout)")
        if not isinstance(replies := self._task.result() if self._task.done() else late, Exception):
            return _example(replies)
        if overdue:
            raise TrainingError(f"the engine gave no tokens of version {version} to check it on: {replies}")
        return None

    async def _sample(self) -> list[tuple[list[int], Sample]] | Exception:
        """The version is the engine's own word only where it is newer: one that missed an update must be caught."""
        source, version = self._source, self._version
        try:
            ids = source.chat.encode(source.chat.render(source.prompts[version % len(source.prompts)].prompt))
            contexts = [ids[-CONTEXTS[-1] :][:length] for length in CONTEXTS]
            params = replace(source.sampling_params(), max_tokens=REPLY_TOKENS, stop=())
            seeded = [(each, replace(params, seed=derive_seed(version, at))) for at, each in enumerate(contexts)]
            replies = await asyncio.gather(*(self._engine.sample(*request) for request in seeded))
        except Exception as error:
            return error
        if any(any(ages_of(reply, version, self._version)) for reply in replies):
            return await self._sample()
        return list(zip(contexts, replies, strict=True))


def _fresh_reply(groups: Sequence[TrainingGroup], version: int) -> Example | None:
    """If the batch has enough tokens of the current version, a few of their replies."""
    replies, tokens = [], 0
    for group in groups:
        for trajectory in group.scored:
            for at, turn in enumerate(trajectory.turns):
                if turn.reply.ids and not any(ages_of(turn.reply, group.version, version)):
                    replies.append((trajectory.context_ids(at), turn.reply))
                    if (tokens := tokens + len(turn.reply.ids)) >= ENOUGH:
                        return _example(replies)
    return None


def _example(replies: Sequence[tuple[list[int], Sample]]) -> Example:
    paths = [Path([*seen, *reply.ids], range(len(seen), len(seen) + len(reply.ids))) for seen, reply in replies]
    logprobs = torch.tensor([logprob for _, reply in replies for logprob in reply.logprobs])
    return Example(paths, torch.zeros_like(logprobs), logprobs)
