"""Runs one episode, from a prompt to a scored trajectory."""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.envs.registration import EnvSpec, resolve
from skyrl_gym.error import Error
from skyrl_gym.isolation import DeadlineError, Diverged, Workers
from skyrl_gym.isolation.stacks import describe
from skyrl_gym.pictures import has_pictures, inline_pictures
from skyrl_gym.rollout.chat_format import ChatFormat
from skyrl_gym.rollout.env_session import EnvSession, RewardError
from skyrl_gym.rollout.env_thread import within
from skyrl_gym.rollout.overflow import overflows
from skyrl_gym.rollout.remote_env import RemoteSession
from skyrl_gym.rollout.sampler import Sample, Sampler, SamplingParams, derive_seed
from skyrl_gym.rollout.trajectory import Failure, Trajectory, Turn
from skyrl_gym.rollout.transcript import Transcript
from skyrl_gym.tools.counts import episode_counts


@dataclass(frozen=True, kw_only=True)
class EpisodeLimits:
    max_turns: int | None = None  # None: until the environment is done
    max_input_length: int | None = None  # tokens; no turn starts on a longer context
    max_sequence_length: int | None = None  # tokens; a reply is cut where context and reply reach it
    env_timeout: float = 300.0  # seconds, for each call to the environment
    sample_timeout: float = 3600.0  # seconds, for each reply, time in the sampler's queue included


async def run_episode(
    env: str | EnvSpec,
    prompt: ConversationType,
    *,
    sampler: Sampler,
    chat: ChatFormat,
    params: SamplingParams | None = None,
    extras: Mapping[str, Any] | None = None,
    env_config: Mapping[str, Any] | None = None,
    limits: EpisodeLimits | None = None,
) -> Trajectory:
    """Makes the environment, plays it to the end and closes it.

    Whatever goes wrong in the environment or the sampler becomes the trajectory's `failure`, with the turns so far.
    Each turn's seed derives from `params.seed` and the turn's number.

    Within `with Workers():` the environment runs in a worker process, and otherwise in this one.
    """
    spec = env if isinstance(env, EnvSpec) else resolve(env)
    limits = limits or EpisodeLimits()
    extras = dict(extras or {})
    if limits.max_turns is not None:
        extras["max_turns"] = limits.max_turns
    workers, outer_counts, starts = Workers.current(), episode_counts.get(), 0
    try:
        while True:
            episode_counts.set(counts := {"tool_calls": 0, "tool_errors": 0})
            timeout, starts = limits.env_timeout, starts + 1
            session = EnvSession(spec, timeout) if workers is None else RemoteSession(workers, spec, timeout, starts)
            episode = _Episode(session, sampler, chat, params or SamplingParams(), limits)
            with contextlib.suppress(Diverged):  # it lost its worker, and cannot be brought back to where it was
                trajectory = await episode.run(prompt, extras, env_config or {})
                break
    finally:
        episode_counts.set(outer_counts)
    if counts["tool_calls"] or episode.tools or session.has_tools:
        trajectory.metrics = {**counts, **trajectory.metrics}
    return trajectory


class _Failed(Exception):
    """Carries a `Failure` out of the episode."""


class _Episode:
    def __init__(
        self,
        session: EnvSession | RemoteSession,
        sampler: Sampler,
        chat: ChatFormat,
        params: SamplingParams,
        limits: EpisodeLimits,
    ) -> None:
        self.trajectory = Trajectory()
        self.tools: Any = None
        self._session, self._sampler, self._chat, self._params, self._limits = session, sampler, chat, params, limits

    async def run(self, prompt: ConversationType, extras: dict[str, Any], env_config: Mapping[str, Any]) -> Trajectory:
        try:
            await self._play(prompt, extras, env_config)
        except Diverged:
            raise
        except _Failed as failed:
            self._fail(failed.args[0])
        except DeadlineError as error:
            self._fail(Failure("timeout", str(error)))
        except RewardError as error:
            self._fail(Failure("reward", str(error)))
        except Exception as error:
            self._fail(Failure("environment", describe(error)))
        finally:
            await self._session.close()
        return self.trajectory

    async def _play(self, prompt: ConversationType, extras: dict[str, Any], env_config: Mapping[str, Any]) -> None:
        self.trajectory.messages, self.tools = await self._session.start(prompt, extras, env_config)
        self.trajectory.messages = await self._fetched(self.trajectory.messages)
        if limit := self._limit_far_passed(self.trajectory.messages):
            raise _Failed(Failure("prompt_too_long", f"the prompt is longer than {limit} allows"))
        transcript = _templated(Transcript, self._chat, self.trajectory.messages, self.tools)
        self.trajectory.messages, self.trajectory.tools = list(transcript.messages), transcript.tools
        if limit := self._limit_passed(transcript):
            raise _Failed(Failure("prompt_too_long", f"the prompt is longer than {limit} allows"))
        while await self._take_turn(transcript):
            pass
        self.trajectory.metrics = await self._session.metrics()

    async def _take_turn(self, transcript: Transcript) -> bool:
        """Samples one reply and steps the environment with it. Returns whether the episode goes on."""
        trajectory = self.trajectory
        room = (self._limits.max_sequence_length or math.inf) - len(transcript.ids)
        turn = Turn(transcript.context, await self._sample(transcript.ids, int(min(self._params.max_tokens, room))))
        trajectory.turns.append(turn)
        trajectory.messages.append({"role": "assistant", "content": self._chat.reply_text(turn.reply.ids)})

        step = await self._session.step(transcript.action(turn.reply.ids))
        turn.reward, trajectory.success = step.reward, step.success
        for name, value in step.reward_parts.items():
            trajectory.reward_parts[name] = trajectory.reward_parts.get(name, 0.0) + value
        step.observations = await self._fetched(step.observations)
        trajectory.messages += step.observations

        if turn.reply.stop_reason == "length" and room < self._params.max_tokens:
            trajectory.ended_by = "max_sequence_length"
        elif step.done:
            trajectory.ended_by = "done"
        elif len(trajectory.turns) == self._limits.max_turns:
            trajectory.ended_by = "max_turns"
        elif limit := self._limit_far_passed([{"content": step.replacement}, *step.observations]):
            trajectory.ended_by = limit
        else:
            _templated(transcript.advance, turn.reply.ids, step.observations, step.replacement)
            if not (limit := self._limit_passed(transcript)):
                return True
            trajectory.ended_by = limit
        return False

    async def _fetched(self, messages: ConversationType) -> ConversationType:
        if self._chat._pictures and self._chat._pictures.fetch_urls and has_pictures(messages):
            return await asyncio.to_thread(inline_pictures, messages, fetch=True)
        return messages

    def _limit_far_passed(self, messages: ConversationType) -> Any:
        for name in ("max_input_length", "max_sequence_length"):
            if overflows(messages, getattr(self._limits, name), lambda text: len(self._chat.encode(text))):
                return name
        return None

    def _limit_passed(self, transcript: Transcript) -> Any:
        if len(transcript.ids) > (self._limits.max_input_length or math.inf):
            return "max_input_length"
        if len(transcript.ids) >= (self._limits.max_sequence_length or math.inf):
            return "max_sequence_length"
        return None

    async def _sample(self, context: list[int], max_tokens: int) -> Sample:
        seed = None if self._params.seed is None else derive_seed(self._params.seed, len(self.trajectory.turns))
        stop_ids = (*self._params.stop_token_ids, *self._chat.end_ids)
        params = replace(self._params, max_tokens=max_tokens, seed=seed, stop_token_ids=stop_ids)
        try:
            reply = self._sampler.sample(context, params)
            return await within(self._limits.sample_timeout, "the sampler did not reply", reply)
        except DeadlineError:
            raise
        except Exception as error:
            raise _Failed(Failure("sampler", describe(error))) from error

    def _fail(self, failure: Failure) -> None:
        self.trajectory.ended_by, self.trajectory.failure, self.trajectory.success = "failure", failure, False


def _templated(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Error as error:
        raise _Failed(Failure("template", str(error))) from error
