"""Says in words what a run's curves would hide: steps that learnt nothing, changes on resuming, and failed episodes."""

from collections.abc import Mapping
from itertools import takewhile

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
_CHANGES = {CODE_CHANGED: "the code changed", SETTINGS_CHANGED: "the settings changed"}

FAILURES_OF = {"eval/all/avg_score": "eval/all/failed", "reward/avg_raw_reward": "rollout/failed"}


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


def notices(record: Record) -> list[str]:
    """What the report and the monitor show above the curves."""
    found = [f"{what} before step {step}" for step, what in changes(record)]
    for score, key in FAILURES_OF.items():
        if failed := [(step, count) for step, count in record.series(key) if count]:
            total, (step, count) = sum(count for _, count in failed), failed[-1]
            found.append(f"{score} leaves out {total:.0f} episodes that failed, the last {count:.0f} at step {step}")
    return [*filter(None, [idle_notice(record)]), *found]


def failures_beside(score: str, metrics: Mapping[str, float]) -> str:
    """What stands after a score that leaves out failed episodes, such as " (4 of 8 episodes failed)"."""
    if not (failed := metrics.get(key := FAILURES_OF.get(score, ""))):
        return ""
    scored = metrics.get(key.replace("failed", "scored"))
    return f" ({failed:.0f}{'' if scored is None else f' of {failed + scored:.0f}'} episodes failed)"
