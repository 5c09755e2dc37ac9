"""The model, as an agent sees it for one episode."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from skyrl_agent.config.schema import GeneratorConfig
from skyrl_agent.deadline import reply_within
from skyrl_agent.episode.branches import Branches
from skyrl_agent.episode.policy import Overlong, Policy, Prompt, Reply, SteeredReply, Tools
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import Error
from skyrl_gym.isolation import DeadlineError
from skyrl_gym.rollout import Failure, SamplingParams, Trajectory, derive_seed, describe, overflows


class Cut(Exception):
    """Raised when a limit ends the episode. What was done so far is still graded."""

    def __init__(self, ended_by: Any, key: str = "") -> None:
        """Names the limit that was reached. Give its `key` in the task file if that is not `generator.<ended_by>`."""
        super().__init__(f"the episode reached its limit {key or f'generator.{ended_by}'}")
        self.ended_by = ended_by


class Broken(Exception):
    """Raised when the episode has failed and cannot be scored."""

    def __init__(self, kind: Any, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(kind, message)


class Episode:
    """Lets an agent build prompts and sample replies, while it records the trajectory and enforces the limits.

    An agent should not catch `Cut` or `Broken`: the runner deals with them.
    """

    def __init__(self, policy: Policy, limits: GeneratorConfig, params: SamplingParams, trajectory: Trajectory) -> None:
        self.policy, self.limits, self.params, self.trajectory = policy, limits, params, trajectory
        self.last_reply = ""
        self._branches, self._deadline = Branches(trajectory), time.monotonic() + limits.max_seconds
        self._asked = self._promised = 0  # requests, and tokens of the replies under way
        trajectory.metrics |= {"turns": 0, "sampled_tokens": 0, "tool_calls": 0, "tool_errors": 0}

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def start(self, messages: ConversationType, tools: Tools = None) -> Prompt:
        """Builds the prompt that starts a new context from `messages`."""
        return self._unless_overlong(messages, tools, lambda: _templated(self.policy.prompt, messages, tools))

    def extend(self, prompt: Prompt, reply: Reply, observations: ConversationType) -> Prompt:
        """Builds the prompt that follows `reply` and its observations. It keeps the exact ids that were sampled."""
        return self._unless_overlong(observations, prompt.tools, lambda: _templated(prompt.then, reply, observations))

    async def ask(
        self, prompt: Prompt, *, stop: Sequence[str] = (), max_tokens: int | None = None, answers: bool = True
    ) -> Reply:
        """Samples the model's reply to `prompt`, and records it as a turn.

        If a limit ends the episode after this turn, this reply is graded. Pass `answers=False` for a reply that must
        never count as the answer.
        """
        self.trajectory.messages += prompt.news
        self.trajectory.tools = self.trajectory.tools or prompt.tools
        wanted = min(max_tokens or self.params.max_tokens, self.params.max_tokens)
        room, cut = self._room(prompt)
        seed = None if self.params.seed is None else derive_seed(self.params.seed, self._asked)
        params = replace(self.params, max_tokens=int(min(wanted, room)), stop=(*self.params.stop, *stop), seed=seed)
        reply = await self._complete(prompt, params)
        if reply.sample is not None and prompt.ids is not None:
            for before, sample in reply.drawn if isinstance(reply, SteeredReply) else [((), reply.sample)]:
                self._branches.add([*prompt.ids, *before], sample)
        self.last_reply = reply.text if answers else ""
        self.trajectory.messages.append({"role": "assistant", "content": reply.text})
        self.trajectory.metrics["turns"] += 1
        self.trajectory.metrics["sampled_tokens"] += reply.tokens
        if reply.cut_off and room < wanted:
            raise cut
        return reply

    def _unless_overlong(self, news: ConversationType, tools: Tools, build: Callable[[], Prompt]) -> Prompt:
        limit = self.limits.max_sequence_length
        if limit is not None and overflows(news, limit, self.policy.count_tokens):
            return Overlong(news, tools, 2 * limit, build)
        return build()

    def _give_time(self, seconds: float) -> None:
        self._deadline += seconds

    def _room(self, prompt: Prompt) -> tuple[float, Cut]:
        """How many tokens the next reply may have, and the limit that says so."""
        limits, spent = self.limits, self.trajectory.metrics["sampled_tokens"] + self._promised
        in_context = (limits.max_sequence_length or math.inf) - len(prompt)
        in_total = (limits.max_sampled_tokens or math.inf) - spent
        if in_context < 1 and not self._asked:
            raise Broken("prompt_too_long", "the prompt is longer than generator.max_sequence_length allows")
        if self._asked == limits.max_turns:
            raise Cut("max_turns")
        if self.seconds_left <= 0:
            raise Cut("max_seconds")
        room = min(in_context, in_total)
        cut = Cut("max_sequence_length") if room == in_context else Cut("max_tokens", "generator.max_sampled_tokens")
        if room < 1:
            raise cut
        return room, cut

    async def _complete(self, prompt: Prompt, params: SamplingParams) -> Reply:
        self._asked, self._promised = self._asked + 1, self._promised + params.max_tokens
        seconds = min(self.seconds_left, self.limits.sample_timeout)
        try:
            return await reply_within(seconds, prompt.complete(params))
        except DeadlineError:
            if seconds == self.limits.sample_timeout:
                raise Broken("timeout", "the model gave no reply within generator.sample_timeout") from None
            if self.trajectory.metrics["turns"]:
                raise Cut("max_seconds") from None
            raise Broken("timeout", "the model gave no reply within generator.max_seconds") from None
        except Cut:
            raise
        except Exception as error:
            raise Broken("sampler", describe(error)) from error
        finally:
            self._promised -= params.max_tokens


def _templated(function: Callable[..., Prompt], *arguments: Any) -> Prompt:
    try:
        return function(*arguments)
    except Error as error:
        raise Broken("template", str(error)) from error
