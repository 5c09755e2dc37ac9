"""Says in words what a run's curves would hide, and where to find the episodes that show it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import fmean, median
from typing import Any

from skyrl_train.tracking.record import Record

IDLE = "idle/"  # a step that learnt nothing logs each of its causes under this prefix
IDLE_STEPS = 3  # in a row, before it is worth a word
_IDLE_CAUSES = {
    "cut_off": "Most replies are cut off, so they carry no loss or give no answer: "
    "raise generator.sampling_params.max_generate_length",
    "overlong_filtering": "generator.apply_overlong_filtering, which the preset dapo sets, leaves out every episode "
    "with a reply that is cut off: set it to false to train on them",
    "masked": "The episodes reach a limit, and so carry no loss: "
    "raise generator.max_sequence_length, or an agent's limits",
    "same_reward": "The episodes of a prompt all get the same reward, so none is better than another: try the reward "
    "with `skyrl-gym check`, raise generator.n_samples_per_prompt or generator.sampling_params.temperature, "
    "or give easier data.train_data",
    "solved": "Every episode is solved already: give harder data.train_data, or lower trainer.max_training_steps",
}

CODE_CHANGED, SETTINGS_CHANGED = "run/code_changed", "run/settings_changed"  # logged at the first step after it
RESTARTED = "run/restarted"  # likewise
_CHANGES = {CODE_CHANGED: "the code changed", SETTINGS_CHANGED: "the settings changed"}

FAILURES_OF = {"eval/all/avg_score": "eval/all/failed", "reward/avg_raw_reward": "rollout/failed"}

RECENT_STEPS = 5
LARGE_GAP = 0.05  # more than bfloat16 explains
MANY_CUT_OFF = 0.25  # of the replies


@dataclass(frozen=True)
class Notice:
    text: str
    search: Mapping[str, Any] | None = None  # the fields of a `Search` for the episodes that show it


def idle_notice(record: Record) -> str | None:
    """Says why nothing is learnt, if that is so of the last few steps or of most."""
    steps = [step for step, _ in record.series("tokens/sampled")]
    by_cause = {cause: {step for step, _ in record.series(IDLE + cause)} for cause in _IDLE_CAUSES}
    idle = set[int]().union(*by_cause.values())
    latest = {*takewhile(idle.__contains__, reversed(steps))}
    if idle and len(idle) == len(steps):
        which = f"nothing was learnt in any of the {len(steps)} steps, so the model is no better than it began"
    elif len(latest) >= IDLE_STEPS:
        which, idle = f"nothing was learnt in the last {len(latest)} steps", latest
    elif 2 * len(idle) > len(steps):
        which = f"nothing was learnt in {len(idle)} of the {len(steps)} steps"
    else:
        return None
    counts = {cause: len(idle & found) for cause, found in by_cause.items()}
    usual = [_IDLE_CAUSES[cause] for cause, count in counts.items() if 2 * count >= max(counts.values())]
    return ". ".join([which, *usual])


def changes(record: Record) -> list[tuple[int, str]]:
    """The first step after each change to a resumed run, and what it was."""
    return sorted((step, what) for key, what in _CHANGES.items() for step, _ in record.series(key))


def notices(record: Record) -> list[Notice]:
    """What the page and the monitor show above the curves, the gravest first."""
    found = [_idle(record), _collapse(record), _gap(record), _skipped(record), *_failures(record), _cut_off(record)]
    return [*filter(None, found), *(Notice(f"{what} before step {step}") for step, what in changes(record))]


def _idle(record: Record) -> Notice | None:
    if (text := idle_notice(record)) is None:
        return None
    last = max(step for cause in _IDLE_CAUSES for step, _ in record.series(IDLE + cause))
    return Notice(text, {"step": last, "phase": "train"})


def _collapse(record: Record) -> Notice | None:
    """The latest rewards have lost over half of the run's rise, and more than their noise can explain."""
    points = record.series("reward/avg_raw_reward")
    size = max(RECENT_STEPS, len(points) // 20)
    spans = [points[end - size : end] for end in range(len(points), size - 1, -size)][::-1]
    if len(spans) < 2:
        return None
    means = [fmean(value for _, value in span) for span in spans]
    best = means.index(max(means))
    # The median jump between steps, which the fall itself does not inflate. For normal noise it is about one sigma.
    noise = median(abs(after - before) for (_, before), (_, after) in pairwise(points)) * math.sqrt(2 / size)
    if means[best] - means[-1] <= max(5 * noise, (means[best] - min(means[: best + 1])) / 2, abs(means[best]) / 10):
        return None
    text = (
        f"the reward fell from {means[best]:.3g} around step {spans[best][size // 2][0]} to {means[-1]:.3g} in the "
        f"last {size} steps. If the replies have broken down, lower trainer.policy.optimizer_config.lr"
    )
    return Notice(text, {"step": points[-1][0], "phase": "train", "order": "lowest"})


def _gap(record: Record) -> Notice | None:
    step, gap = max(record.series("policy/logprob_gap"), key=lambda point: point[1], default=(0, 0.0))
    if gap <= LARGE_GAP:
        return None
    text = (
        f"the sampler's and the learner's logprobs differ by {gap:.2g} on average at step {step}, which biases the "
        "gradient. Compare generator.model_dtype with trainer.dtype"
    )
    return Notice(text, {"step": step, "phase": "train", "order": "gap"})


def _skipped(record: Record) -> Notice | None:
    if not (skipped := record.series("policy/skipped_updates")):
        return None
    total, step = sum(count for _, count in skipped), skipped[-1][0]
    text = f"{total:.0f} updates were skipped as their gradient was not finite, the last at step {step}"
    return Notice(text, {"step": step, "phase": "train"})


def _failures(record: Record) -> Iterator[Notice]:
    for score, key in FAILURES_OF.items():
        if failed := [(step, count) for step, count in record.series(key) if count]:
            total, (step, count) = sum(count for _, count in failed), failed[-1]
            yield Notice(
                f"{score} leaves out {total:.0f} episodes that failed, the last {count:.0f} at step {step}",
                {"step": step, "phase": "eval" if key.startswith("eval/") else "train", "failed": True},
            )


def _cut_off(record: Record) -> Notice | None:
    recent = record.series("rollout/cut_off")[-RECENT_STEPS:]
    if not recent or (share := fmean(value for _, value in recent)) <= MANY_CUT_OFF:
        return None
    text = (
        f"{share:.0%} of the replies in the last {len(recent)} steps are cut off at "
        "generator.sampling_params.max_generate_length"
    )
    return Notice(text, {"step": max(step for step, value in recent if value), "phase": "train", "order": "longest"})


def failures_beside(score: str, metrics: Mapping[str, float]) -> str:
    """What stands after a score that leaves out failed episodes, such as " (4 of 8 episodes failed)"."""
    if not (failed := metrics.get(key := FAILURES_OF.get(score, ""))):
        return ""
    scored = metrics.get(key.replace("failed", "scored"))
    return f" ({failed:.0f}{'' if scored is None else f' of {failed + scored:.0f}'} episodes failed)"
