"""Checks at every step that the learner computes the logprobs that the sampler reported."""

import asyncio
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from skyrl_gym.pictures import FIRST_PICTURE_ID
from skyrl_gym.rollout import Context, Sample, Sampler, Trajectory, Turn, derive_seed
from skyrl_train.cancellation import stop
from skyrl_train.config.trainer import LogprobGapConfig
from skyrl_train.error import TrainingError
from skyrl_train.learners.base import Example, Scorer
from skyrl_train.methods.base import StepMetrics, in_chunks
from skyrl_train.methods.examples import ScoredEpisode, ages_of, paths_of
from skyrl_train.rollout.groups import GroupSource
from skyrl_train.rollout.staleness import Staleness
from skyrl_train.rollout.worker import TrainingGroup

logger = logging.getLogger(__name__)

_CAUSES = """Likely causes:
- the engine and the learner compute in different types (generator.model_dtype, trainer.dtype);
- a custom generator encodes text again instead of keeping the sampled ids, or samples at another temperature;
- the weights have diverged (lower trainer.policy.optimizer_config.lr)."""

# Several short replies after nested contexts take few decoding steps, and one small tree.
CONTEXTS, REPLY_TOKENS = (4, 8, 12, 16), 3
ENOUGH = len(CONTEXTS) * REPLY_TOKENS
PATIENCE_SECONDS = 5.0  # an engine with a long queue is not waited for at every step
MAX_UNCHECKED_STEPS = 4  # in a row


class LogprobGapCheck:
    def __init__(self, config: LogprobGapConfig, *, float32: bool, fp8: bool = False) -> None:
        """Sets the gaps at which to warn and to stop.

        bfloat16 has honest differences that float32 has not, and FP8 has more, so their default levels are higher.
        """
        warn, stop = (0.2, 1.0) if fp8 else (1e-3, 0.05) if float32 else (0.05, 0.5)
        self._warn, self._stop = config.warn or warn, config.stop or stop
        self._warned = False

    def cannot_check(self) -> None:
        if not self._warned:
            logger.warning("the generator gives no rollout_logprobs, so the sampler cannot be checked")
        self._warned = True

    def check(self, sampler_logprobs: Sequence[Tensor], learner_logprobs: Sequence[Tensor]) -> dict[str, float]:
        """Both are in like parts, which together have at least one token."""
        gaps = (ours.sub_(theirs).abs_() for ours, theirs in in_chunks(sampler_logprobs, learner_logprobs))
        sums, maxima = torch.tensor([(each.sum().item(), each.max().item()) for each in gaps], dtype=torch.float64).T
        mean, largest = sums.sum().item() / sum(map(len, sampler_logprobs)), maxima.max().item()
        found = f"the sampler's and the learner's logprobs differ by {mean:.2g} on average (at most {largest:.2g})"
        if not mean <= self._stop:  # NaN too
            raise TrainingError(
                f"{found}, over trainer.logprob_gap.stop ({self._stop:g}), so the update was not applied. {_CAUSES}"
            )
        if mean > self._warn:
            logger.warning(
                "%s, over trainer.logprob_gap.warn (%g). %s", found, self._warn, "" if self._warned else _CAUSES
            )
            self._warned = True
        return {"policy/logprob_gap": mean, "policy/logprob_gap_max": largest}


@dataclass(frozen=True)
class SamplerCheck:
    """Compares the sampler's logprobs with the learner's.

    On tokens of the current version a difference is a fault. On older ones it is staleness.
    """

    gap_check: LogprobGapCheck
    learner: Scorer
    temperature: float
    asynchronous: bool
    spare: Example | None  # tokens of the current version, to run if too few were among those scored

    def __call__(
        self, episodes: Sequence[ScoredEpisode], scores: Sequence[Tensor | None], step_metrics: StepMetrics
    ) -> None:
        """Checks one batch.

        `scores` are the learner's logprobs of each episode or, if there are more, of each of their sequences. One that
        was not run has None.
        """
        columns = [(_sampler_logprobs(episode.example), episode.fresh) for episode in episodes]
        if len(scores) > len(episodes):
            columns = [pair for episode in episodes for pair in _by_sequence(episode)]
        ran = [(*column, own) for column, own in zip(columns, scores, strict=True) if own is not None]
        sampled, fresh, learnt = ([*each] for each in zip(*ran, strict=True))
        if unknown := has_nan(sampled):
            self.gap_check.cannot_check()
        if self.asynchronous:
            ages, current = torch.cat([episode.ages for episode in episodes]), torch.cat(learnt)
            step_metrics.update(Staleness.of(current if unknown else torch.cat(sampled), current, ages).metrics())
            step_metrics.note("staleness/max_version_gap", int(ages.max()))
        if unknown:
            return
        for at, mask in enumerate(fresh):
            if not mask.numpy().all():
                sampled[at], learnt[at] = sampled[at][mask], learnt[at][mask]
        if sum(map(len, learnt)) < ENOUGH and self.spare is not None:
            learnt += step_metrics.count(self.learner.forward([self.spare], self.temperature)).scores
            sampled.append(_sampler_logprobs(self.spare))
        if any(map(len, learnt)):
            step_metrics.update(self.gap_check.check(sampled, learnt))


def _by_sequence(episode: ScoredEpisode) -> Iterable[tuple[Tensor, Tensor]]:
    """The sampler's logprobs of each of an episode's sequences, and which of those are fresh."""
    sizes = [len(path.targets) for path in episode.example.paths]
    return zip(_sampler_logprobs(episode.example).split(sizes), episode.fresh.split(sizes), strict=True)


def has_nan(parts: Iterable[Tensor]) -> bool:
    return any(len(part) and math.isnan(part.numpy().max()) for part in parts)


def _sampler_logprobs(example: Example) -> Tensor:
    assert example.sampler_logprobs is not None
    return example.sampler_logprobs


class Probe:
    def __init__(self, engine: Sampler, source: GroupSource, timeout: float) -> None:
        self._engine, self._source, self._timeout = engine, source, timeout
        self._version, self._unchecked = 0, MAX_UNCHECKED_STEPS
        self._task: asyncio.Task[list[tuple[list[int], Sample]] | Exception] | None = None

    def start(self, version: int) -> None:
        """Asks the engine for a few tokens of this version.

        A request that is still queued keeps its place, as it will be served with these weights too.
        """
        self._version = version
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._sample())

    async def fresh_tokens(self, groups: Sequence[TrainingGroup], version: int) -> Example | None:
        """Tokens of the current version to check the engine on.

        They are from the batch if it has enough, since that checks the generator too; or else the probe's.
        """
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
        """Samples the probe's short replies.

        The version is the engine's own word only where it is newer: one that missed an update must be caught.
        """
        source, version = self._source, self._version
        try:
            ids = source.chat.encode(source.chat.render(source.prompts[version % len(source.prompts)].prompt))
            ids = [token for token in ids if token < FIRST_PICTURE_ID]  # a picture cannot be cut
            contexts = [ids[-CONTEXTS[-1] :][:length] for length in CONTEXTS]
            params = replace(source.sampling_params(), max_tokens=REPLY_TOKENS, stop=())
            seeded = [(each, replace(params, seed=derive_seed(version, at))) for at, each in enumerate(contexts)]
            replies = await asyncio.gather(*(self._engine.sample(*request) for request in seeded))
        except Exception as error:
            return error
        if any(ages_of(reply, version, self._version).any() for reply in replies):
            return await self._sample()
        return list(zip(contexts, replies, strict=True))


def _fresh_reply(groups: Sequence[TrainingGroup], version: int) -> Example | None:
    """If the batch has enough tokens of the current version, a few of their replies."""
    replies, tokens = [], 0
    for group in groups:
        for trajectory in group.scored:
            for at, turn in enumerate(trajectory.turns):
                if turn.reply.ids and not ages_of(turn.reply, group.version, version).any():
                    replies.append((trajectory, at))
                    if (tokens := tokens + len(turn.reply.ids)) >= ENOUGH:
                        return _of_turns(replies)
    return None


def _example(replies: Sequence[tuple[list[int], Sample]]) -> Example:
    return _of_turns([(Trajectory([Turn(Context(seen), reply)]), 0) for seen, reply in replies])


def _of_turns(turns: Sequence[tuple[Trajectory, int]]) -> Example:
    paths = [paths_of(replace(each, turns=each.turns[: at + 1]), step_wise=True)[-1] for each, at in turns]
    logprobs = torch.tensor([logprob for each, at in turns for logprob in each.turns[at].reply.logprobs])
    return Example(paths, torch.zeros_like(logprobs), logprobs)
