"""Turns trajectories and written conversations into the examples that a learner takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skyrl_gym.rollout import ChatFormat, Sample, Trajectory, Transcript
from skyrl_train.config import SkyRLConfig
from skyrl_train.dataset.conversations import Conversation
from skyrl_train.error import TrainingError
from skyrl_train.inference_engines.traces import TracedSample
from skyrl_train.learners.base import Example
from skyrl_train.packing import Experts, Support, TokenSequence
from skyrl_train.rollout.groups import is_cut_off
from skyrl_train.sequences import Packed, Runs, as_array, joined

_NO_AGE, _FRESH = torch.tensor(0, dtype=torch.int32), torch.tensor(True)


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
    paths: list[tuple[list[Sequence[int]], list[range], list[int]]] = []  # ids, targets, and the targets' turns
    length = 0
    for index, turn in enumerate(trajectory.turns):
        context = turn.context
        if paths and not step_wise and context.parent == index - 1 and context.kept == length:
            paths[-1][0].append(context.new_ids)
        else:
            paths.append(([trajectory.context_ids(index) if context.kept else context.new_ids], [], []))
        pieces, targets, turns = paths[-1]
        start = sum(map(len, pieces))
        targets.append(range(start, length := start + len(turn.reply.ids)))
        pieces.append(turn.reply.ids)
        turns += [index] if turn.reply.ids else []
    return [
        TokenSequence(
            Packed.of(pieces, "i"), Runs(targets), _support(trajectory, turns), _routes(trajectory, turns[-1])
        )
        for pieces, targets, turns in paths
        if turns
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
    logprobs = torch.from_numpy(joined((turn.reply.logprobs for turn in trajectory.turns), "f"))
    return Example(paths_of(trajectory, step_wise=step_wise), torch.zeros(()).expand(len(logprobs)), logprobs)


def for_another_model(examples: Sequence[Example]) -> list[Example]:
    """The examples without the policy's routes, which mean nothing to a reference, a critic or a teacher."""
    if all(path.routes is None for each in examples for path in each.paths):
        return [*examples]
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
    token_rewards, reward, sampled = np.zeros(len(example)), 0.0, 0
    for turn in trajectory.turns:
        earned = 0.0 if cut_off and generator.zero_reward_on_non_stop else turn.reward
        earned -= length_penalty(len(turn.reply.ids), config)
        reward, sampled = reward + earned, sampled + len(turn.reply.ids)
        if len(token_rewards):
            token_rewards[max(sampled - 1, 0)] += earned
    masked = trajectory.masked or trajectory.ended_by == "max_sequence_length"
    masked |= cut_off and generator.apply_overlong_filtering
    ages = [ages_of(turn.reply, started, version) for turn in trajectory.turns if started < version]
    if any(reply.any() for reply in ages):
        fresh = np.repeat([not reply.any() for reply in ages], [*map(len, ages)])
        by_token = torch.from_numpy(np.concatenate(ages)), torch.from_numpy(fresh)
    else:
        by_token = _NO_AGE.expand(sampled), _FRESH.expand(sampled)
    return ScoredEpisode(example, reward, torch.from_numpy(token_rewards), sampled > 0 and not masked, *by_token)


def ages_of(reply: Sample, started: int, version: int) -> NDArray[np.int32]:
    """How many versions old each token of a reply is.

    A generator that records no versions gives zeros, and its tokens count from when their episode began.
    """
    if started >= version:
        return np.zeros(len(reply.versions), np.int32)
    return version - as_array(reply.versions, "i").clip(started, version)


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
