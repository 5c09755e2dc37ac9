"""Lets verl train a task file's agent, by wrapping it as one of verl's agent loops."""

import functools
import uuid
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput

from skyrl_agent.auto import AutoAgentRunner, token_policy
from skyrl_agent.episode.episode import Cut
from skyrl_agent.episode.result import Result
from skyrl_agent.plan import Plan
from skyrl_gym.data import to_row
from skyrl_gym.error import ConfigError
from skyrl_gym.rollout import ChatFormat, Sample, SamplingParams

__all__ = ["AgentLoop"]


@dataclass
class _Segment:
    """One of verl's training sequences: a series of turns, each of which appends to the one before."""

    ids: list[int]
    prompt_length: int
    logprobs: list[float | None] = field(default_factory=list)  # of the response; None where it was not sampled


_chat_format = functools.lru_cache(maxsize=8)(ChatFormat)  # making one studies the template


class _Server:
    """Samples from verl's servers for one episode. It keeps each segment within verl's prompt and response lengths."""

    def __init__(self, loop: "AgentLoop") -> None:
        self._loop, self._request_id = loop, uuid.uuid4().hex  # one id keeps an episode on one server
        self.segments: list[_Segment] = []
        self.steps: list[int] = []  # of the weights that replied

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        ids, widths = list(prompt_ids), self._loop.rollout_config
        known = next((one for one in reversed(self.segments) if ids[: len(one.ids)] == one.ids), None)
        start = known.prompt_length if known else min(len(ids), widths.prompt_length)
        if (room := widths.response_length - (len(ids) - start)) < 1:
            raise Cut("max_sequence_length")
        sample = await self._generate(ids, params, min(params.max_tokens, room))
        if known is None or ids[: len(known.ids)] != known.ids:  # a request beside this one may have gone on from it
            self.segments.append(known := _Segment(ids[:start], start))
        known.logprobs += [*[None] * (len(ids) - len(known.ids)), *sample.logprobs]
        known.ids = ids + sample.ids
        return sample

    async def _generate(self, ids: list[int], params: SamplingParams, max_tokens: int) -> Sample:
        asked = {"temperature": params.temperature, "top_p": params.top_p, "top_k": params.top_k or -1}
        asked |= {"max_tokens": max_tokens, "logprobs": True}
        output = await self._loop.server_manager.generate(
            request_id=self._request_id,
            prompt_ids=ids,
            sampling_params={**asked, "stop_token_ids": list(params.stop_token_ids)},
        )
        drawn, extra = list(output.token_ids), output.extra_fields
        if output.stop_reason in ("aborted", "abort") or not drawn:
            raise ConnectionError("verl's server aborted the request")
        steps = [
            extra[key] for key in ("global_steps", "min_global_steps", "max_global_steps") if extra.get(key) is not None
        ]
        self.steps += steps
        # verl says "completed" for both endings.
        full = len(drawn) >= max_tokens and drawn[-1] not in params.stop_token_ids
        whole = Sample(
            drawn, list(output.log_probs), [min(steps, default=0)] * len(drawn), "length" if full else "stop"
        )
        return _chat_format(self._loop.tokenizer).cut_at_stop(whole, params.stop)


_server: ContextVar[_Server] = ContextVar("server")


class _CurrentServer:
    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Sample:
        return await _server.get().sample(prompt_ids, params)


@functools.cache
def _shared(task: str, tokenizer: Any, context: int) -> tuple[Plan, AutoAgentRunner]:
    """Returns the plan and the runner that all of a worker's agent loops share.

    verl makes a loop for each episode, so they must share a runner for the dispatcher's concurrency limits to hold.
    """
    plan = Plan(task)
    policy = token_policy(_CurrentServer(), tokenizer, plan.file.generator.retokenize_chat_history)
    return plan, AutoAgentRunner(plan, policy, context)


class AgentLoop(AgentLoopBase):
    """Runs one episode of a task file for verl. verl chooses the temperature, top-p and top-k.

    The task file gives all else.
    """

    def __init__(self, *arguments: Any, task: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        context = self.rollout_config.prompt_length + self.rollout_config.response_length
        self._plan, self._runner = _shared(task, self.tokenizer, context)

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> Any:
        generator, top_k = self._plan.file.generator, sampling_params.get("top_k", -1)
        params = SamplingParams(
            max_tokens=generator.max_generate_length,
            stop=generator.stop,
            temperature=sampling_params.get("temperature", 1.0),
            top_p=sampling_params.get("top_p", 1.0),
            top_k=top_k if top_k > 0 else None,
        )
        columns = {key: value for key, value in self._plan.file.data.columns.items() if key != "prompt"}
        row = to_row({**kwargs, "prompt": list(kwargs["raw_prompt"]), "env_class": None}, columns, "verl's batch")
        _server.set(server := _Server(self))
        result = await self._runner.play(row, params)
        nothing = _Segment([self.tokenizer.eos_token_id] * 2, 1, [None])  # verl needs a sequence for every row
        outputs = [_output(segment, result, server.steps) for segment in server.segments or [nothing]]
        if len(outputs) > 1 and not self.config.trainer.get("use_v1", False):
            raise ConfigError(
                "this agent starts new contexts within an episode, which needs verl's trainer.use_v1=true"
            )
        return outputs[0] if len(outputs) == 1 else outputs


def _output(segment: _Segment, result: Result, steps: list[int]) -> Any:
    trajectory = result.trajectory
    trained = not (trajectory.masked or trajectory.failure)
    extra: dict[str, Any] = {
        "turn_scores": [],
        "tool_rewards": [],
        "min_global_steps": min(steps, default=None),
        "max_global_steps": max(steps, default=None),
    }
    outcomes = {name: float(result.outcome == name) for name in ("solved", "cut", "failed")}
    return AgentLoopOutput(
        prompt_ids=segment.ids[: segment.prompt_length],
        response_ids=segment.ids[segment.prompt_length :],
        response_mask=[int(trained and logprob is not None) for logprob in segment.logprobs],
        response_logprobs=[logprob or 0.0 for logprob in segment.logprobs],
        reward_score=result.reward or 0.0,
        num_turns=len(trajectory.messages),
        metrics=AgentLoopMetrics(
            generate_sequences=trajectory.metrics.get("run_seconds", 0.0),
            compute_score=trajectory.metrics.get("grade_seconds", 0.0),
        ),
        extra_fields={
            **extra,
            "reward_extra_info": outcomes,
            "failure": trajectory.failure and trajectory.failure.message,
        },
    )
