"""Turns trajectories and written conversations into the examples that a learner takes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from skyrl_gym.rollout import ChatFormat, Sample, Trajectory, Transcript
from skyrl_train.config import SkyRLConfig
from skyrl_train.dataset.conversations import Conversation
from skyrl_train.error import TrainingError
from skyrl_train.inference_engines.traces import TracedSample
from skyrl_train.learners.base import Example
from skyrl_train.packing import Experts, Support, TokenSequence
from skyrl_train.rollout.groups import is_cut_off


@dataclass(frozen=True)
class ScoredEpisode:
    """A scored episode. One that is not `trained` still counts in its group's baseline."""

    example: Example  # with advantages of zero, so far
    reward: float  # with any penalty for length
    token_rewards: Tensor
    trained: bool
    ages: Tensor  # for each token, how many versions before the learner's it was drawn
    fresh: Tensor  # and whether its whole reply is of the learner's: a reply that spans versions sits on older KV


def paths_of(trajectory: Trajectory, *, step_wise: bool = False) -> list[TokenSequence]:
    """Turns a trajectory into token sequences, with every sampled id as a target after its true context.

    A turn that appends to the last one extends its sequence.
    """
    paths: list[tuple[list[int], list[int], list[int]]] = []  # ids, targets, and the turns that those are of
    for index, turn in enumerate(trajectory.turns):
        if paths and not step_wise and turn.context.parent == index - 1 and turn.context.kept == len(paths[-1][0]):
            paths[-1][0].extend(turn.context.new_ids)
        else:
            paths.append((trajectory.context_ids(index), [], []))
        ids, targets, turns = paths[-1]
        targets.extend(range(len(ids), len(ids) + len(turn.reply.ids)))
        ids.extend(turn.reply.ids)
        turns += [index] if turn.reply.ids else []
    return [
        TokenSequence(ids, targets, _support(trajectory, turns), _routes(trajectory, turns[-1]))
        for ids, targets, turns in paths
        if targets
    ]


def _support(trajectory: Trajectory, turns: Sequence[int]) -> Support | None:
    sets = [getattr(trajectory.turns[index].reply, "support", None) for index in turns]
    return None if None in sets else Support.joined([each for each in sets if each is not None])


def _routes(trajectory: Trajectory, index: int) -> Experts | None:
    """The routes of a turn's context and reply. A turn may hold only those that the turn before it lacks."""
    pieces, end = [], None
    while end != 0:
        reply = trajectory.turns[index].reply
        if not isinstance(reply, TracedSample) or reply.routes is None:
            return None
        if end is None or end > reply.routes_from:
            pieces.append(reply.routes[: None if end is None else end - reply.routes_from])
            end = reply.routes_from
        index -= 1
    return np.concatenate(pieces[::-1])


def example_of(trajectory: Trajectory, *, step_wise: bool = False) -> Example:
    """A trajectory's example, with advantages of zero."""
    logprobs = torch.tensor([logprob for turn in trajectory.turns for logprob in turn.reply.logprobs])
    return Example(paths_of(trajectory, step_wise=step_wise), torch.zeros_like(logprobs), logprobs)


def for_another_model(examples: Sequence[Example]) -> list[Example]:
    """The examples without the policy's routes, which mean nothing to a reference, a critic or a teacher."""
    return [replace(each, paths=[replace(path, routes=None) for path in each.paths]) for each in examples]


def check_traces(example: Example, config: SkyRLConfig) -> None:
    asked = {"support": config.trainer.algorithm.enable_sample_support_replay}
    for name, wanted in (asked | {"routes": config.generator.enable_return_routed_experts}).items():
        if wanted and any(getattr(path, name) is None for path in example.paths):
            raise TrainingError(
                f"the {name} of a reply must be replayed, and the generator gave none. It must sample with the batch's "
                "sampling_params, and return trajectories whose turns hold the engine's own samples"
            )


def to_scored_episode(trajectory: Trajectory, config: SkyRLConfig, started: int = 0, version: int = 0) -> ScoredEpisode:
    """Prepares a trajectory for a learner at `version`. The episode began when the engine had version `started`."""
    generator, cut_off = config.generator, is_cut_off(trajectory)
    check_traces(example := example_of(trajectory, step_wise=generator.step_wise_trajectories), config)
    token_rewards, reward, sampled = torch.zeros(len(example), dtype=torch.float64), 0.0, 0
    for turn in trajectory.turns:
        earned = 0.0 if cut_off and generator.zero_reward_on_non_stop else turn.reward
        earned -= length_penalty(len(turn.reply.ids), config)
        reward, sampled = reward + earned, sampled + len(turn.reply.ids)
        if len(token_rewards):
            token_rewards[max(sampled - 1, 0)] += earned
    masked = trajectory.masked or trajectory.ended_by == "max_sequence_length"
    masked |= cut_off and generator.apply_overlong_filtering
    ages = [ages_of(turn.reply, started, version) for turn in trajectory.turns]
    fresh = torch.tensor([not any(reply) for reply in ages], dtype=torch.bool)
    return ScoredEpisode(
        example,
        reward,
        token_rewards,
        trained=sampled > 0 and not masked,
        ages=torch.tensor([*itertools.chain(*ages)]),
        fresh=fresh.repeat_interleave(torch.tensor([*map(len, ages)], dtype=torch.int64)),
    )


def ages_of(reply: Sample, started: int, version: int) -> list[int]:
    """How many versions old each token of a reply is.

    A generator that records no versions gives zeros, and its tokens count from when their episode began.
    """
    return [version - min(max(drawn, started), version) for drawn in reply.versions]


def length_penalty(length: int, config: SkyRLConfig) -> float:
    """The soft overlong punishment of Yu et al. 2025, "DAPO", for one reply."""
    buffer, limit = config.trainer.algorithm.overlong_buffer, config.generator.sampling_params.max_generate_length
    tokens = buffer.len or max(1, limit // 5)
    return buffer.penalty_factor * min(max(length - (limit - tokens), 0) / tokens, 1)


def to_example(conversation: Conversation, chat: ChatFormat) -> Example:
    """Turns a conversation into an example.

    Each assistant message is a token sequence after its own rendered context. The tree joins what the sequences share.
    """
    messages, first, tools = conversation
    if tools:  # a template that knows nothing of tools gets them in the system prompt, as in an episode
        transcript = Transcript(chat, messages, tools)
        messages, first, tools = transcript.messages, first + len(transcript.messages) - len(messages), transcript.tools

    paths = []
    for index in range(max(first, 1), len(messages)):
        if messages[index]["role"] == "assistant":
            seen = chat.encode(chat.render(messages[:index], tools))
            reply = chat.reply_ids(messages[: index + 1], tools)
            paths.append(TokenSequence(seen + reply, range(len(seen), len(seen) + len(reply))))
    return Example(paths, torch.ones(sum(len(path.targets) for path in paths)))
