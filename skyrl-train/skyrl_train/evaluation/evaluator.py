"""Runs one evaluation, from prompts to scores with their uncertainty, and to dumps."""

import itertools
import json
import logging
import math
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from skyrl_gym.rollout import ChatFormat, Trajectory, derive_seed
from skyrl_train import storage
from skyrl_train.dataset.prompts import short_name
from skyrl_train.error import TrainingError
from skyrl_train.generators.base import BatchMetadata
from skyrl_train.rollout.episodes import episodes_of
from skyrl_train.rollout.groups import Group, GroupSource, describe_failures, first_reply
from skyrl_train.rollout.metrics import environment_metrics, mean_metrics, pick_samples, reward_part_metrics
from skyrl_train.tracking.record import Entry

logger = logging.getLogger(__name__)

AGGREGATED = "aggregated_results"

_Z_95 = 1.959964


@dataclass(frozen=True)
class Evaluator:
    source: GroupSource
    batch_size: int
    seed: int
    run_folder: Path
    alone: bool = False  # with no training beside it: its episodes are counted, and it stops if the first all fail
    more_metrics: Callable[[Sequence[Group]], Awaitable[dict[str, float]]] | None = None

    async def __call__(self, step: int) -> Entry:
        """Evaluates the policy on every held-out prompt.

        The seeds are the same at every step, so two scores differ by the weights alone.
        """
        groups: list[Group] = []
        reports = []
        for indices in itertools.batched(range(len(self.source.prompts)), self.batch_size):
            played, own = await self.source.roll_out(
                indices, derive_seed(self.seed, "eval"), BatchMetadata(step, "eval")
            )
            groups += played
            reports += [own] if self.source.rewards else []
            if self.alone and not any(group.scored for group in groups):
                raise TrainingError(f"nothing could be scored: {describe_failures(groups)}")
        if failures := describe_failures(groups):
            logger.warning("evaluation at step %d: %s", step, failures)
        metrics = {f"eval/{key}": value for key, value in mean_metrics(reports).items()} | eval_metrics(groups)
        if not self.source.prompts.has_rewards:
            metrics = {key: value for key, value in metrics.items() if key.endswith(("/failed", "/scored"))}
        metrics |= await self.more_metrics(groups) if self.more_metrics else {}
        write_dumps(self.run_folder / "dumped_evals" / f"global_step_{step}_evals", groups, metrics, self.source.chat)
        if self.alone:
            metrics = metrics | environment_metrics(groups, self.source.prompts.envs)
        return Entry(metrics, pick_samples(groups, "eval"), [episodes_of(groups, "eval", self.source.chat)])


def write_dumps(folder: Path, groups: Sequence[Group], metrics: Mapping[str, float], chat: ChatFormat) -> None:
    files: dict[str, list[Mapping[str, Any]]] = {AGGREGATED: [metrics]}
    for group in groups:
        name = re.sub(r"[^\w.-]|^\.", "_", source_of(group))[:60]
        records = [_record(group, trajectory, chat) for trajectory in group.trajectories]
        files.setdefault(f"{name}_" if name == AGGREGATED else name, []).extend(records)
    with storage.write_folder(folder) as partial:
        for name, lines in files.items():
            (partial / f"{name}.jsonl").write_text("".join(json.dumps(line, default=str) + "\n" for line in lines))


def _record(group: Group, trajectory: Trajectory, chat: ChatFormat) -> dict[str, Any]:
    """One episode's line in a dump.

    `output_response` is all that followed the prompt: replies, and the observations between them.
    """
    turns = trajectory.turns
    prompt = trajectory.context_ids(0) if turns else []
    if chat.retokenize_chat_history:  # its contexts repeat what the template rewrote
        response = "\n".join(str(each.get("content")) for each in trajectory.messages[first_reply(trajectory) :])
    else:
        pieces = [piece for turn in turns for piece in (turn.context.new_ids, turn.reply.ids)][1:]
        response = chat.decode([token for piece in pieces for token in piece])
    return {
        "input_prompt": chat.decode(prompt),
        "output_response": response,
        "score": trajectory.reward,
        "reward_parts": trajectory.reward_parts,
        "stop_reason": turns[-1].reply.stop_reason if turns and not trajectory.failure else "failure",
        "env_class": group.env_class,
        "env_extras": group.row.extras,
        "data_source": group.row.extras.get("data_source") or source_of(group),
        "success": trajectory.success,
        "failure": trajectory.failure and trajectory.failure.message,
        "messages": trajectory.messages,
    }


def source_of(group: Group) -> str:
    """The name that a group is scored under: the row's `data_source`, or else its environment. "all" is taken."""
    name = str(group.row.extras.get("data_source") or short_name(group.env_class)).replace("/", "_")
    return "all_" if name == "all" else name


def pass_at_k(samples: int, passes: int, k: int) -> float:
    """The chance that at least one of `k` samples passes.

    The unbiased estimate of Chen et al. 2021, "Evaluating Large Language Models Trained on Code".
    """
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def confidence_interval(means: Sequence[float]) -> tuple[float, float]:
    """The 95% confidence interval of the mean score.

    It is from each prompt's mean, as a prompt's samples are not independent (Miller 2024, "Adding Error Bars").

    Scores that are all 0 or 1 get Wilson's interval, which stays inside [0, 1] and is not empty when all agree.
    """
    count, mean = len(means), fmean(means)
    if set(means) <= {0.0, 1.0}:
        pull = _Z_95**2 / count
        half = _Z_95 * math.sqrt((mean * (1 - mean) + pull / 4) / count)
        return max(0.0, (mean + pull / 2 - half) / (1 + pull)), min(1.0, (mean + pull / 2 + half) / (1 + pull))
    half = _Z_95 * stdev(means) / math.sqrt(count)
    low, high = (0.0, 1.0) if 0 <= min(means) <= max(means) <= 1 else (-math.inf, math.inf)
    return max(low, mean - half), min(high, mean + half)


def eval_metrics(groups: Sequence[Group]) -> dict[str, float]:
    sources: dict[str, list[Group]] = {"all": list(groups)}
    for group in groups:
        sources.setdefault(source_of(group), []).append(group)
    if len(envs := {group.env_class for group in groups}) > 1:  # a source may mix environments
        for env in sorted(envs):
            sources.setdefault(short_name(env), [group for group in groups if group.env_class == env])
    return {f"eval/{name}/{key}": value for name, part in sources.items() for key, value in _scores(part).items()}


def _scores(groups: Sequence[Group]) -> dict[str, float]:
    """The mean score, its interval and pass@k of some groups.

    Every prompt weighs the same. Failed episodes are counted, and are in no score.
    """
    scores: dict[str, float] = {"failed": sum(len(each.trajectories) - len(each.scored) for each in groups)}
    scores["scored"] = sum(len(each.scored) for each in groups)
    means = [fmean(group.rewards) for group in groups if group.rewards]
    if means:
        scores["avg_score"] = fmean(means)
    if len(means) > 1:
        scores["avg_score_low"], scores["avg_score_high"] = confidence_interval(means)
    counts = [(len(group.scored), sum(each.success for each in group.scored)) for group in groups]
    size = len(groups[0].trajectories)
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        if estimates := [pass_at_k(samples, passes, k) for samples, passes in counts if samples >= k]:
            scores[f"pass_at_{k}"] = fmean(estimates)
    return scores | reward_part_metrics(groups)
