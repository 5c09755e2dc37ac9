"""Finding out what is wrong with an environment and its data before any compute is spent on them."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from skyrl_gym.data.row import Row
from skyrl_gym.envs.base_text_env import ground_truth
from skyrl_gym.envs.registration import EnvSpec
from skyrl_gym.error import DataError, Error
from skyrl_gym.rollout.env_session import describe
from skyrl_gym.rollout.text_episode import TextEpisode, message_text

_SLOW = 1.0  # seconds an episode
_USUAL_FORMATS = ("{}", "#### {}", "<answer>{}</answer>", "Answer: {}", r"\boxed{{}}", "<solution>{}</solution>")


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Literal["pass", "warn", "fail", "skip"]
    detail: str


@dataclass
class _Outcome:
    seen: list[Any]  # the prompt, then each step
    reward: float = 0.0
    success: bool = False
    seconds: float = field(default=0.0, compare=False)


@dataclass
class _Case:
    row: Row
    gold: list[str] | None = None  # the replies that should solve it
    solved: _Outcome | None = None


class Audit:
    def __init__(
        self, spec: EnvSpec, env_config: Mapping[str, Any], answer_format: str | None = None, timeout: float = 60.0
    ) -> None:
        self._spec, self._env_config, self._answer_format, self._timeout = spec, env_config, answer_format, timeout

    def run(self, rows: Sequence[Row], count: int) -> Iterator[Finding]:
        """Runs the audit: checks every row, then plays `count` of them, chosen with a fixed seed."""
        usable, problems = self._check_rows(rows)
        if problems:
            yield Finding("rows", "fail", f"{len(rows) - len(usable)} of {len(rows)} cannot be played. {problems[0]}")
        else:
            yield Finding("rows", "pass", f"all {len(rows)} can be played")
        cases = [_Case(rows[index]) for index in sorted(random.Random(0).sample(usable, min(count, len(usable))))]
        if not cases:
            return
        try:
            yield self._gold(cases)
            yield self._cheat("empty reply", cases, lambda case, prompt: [""])
            yield self._cheat("echo of the prompt", cases, lambda case, prompt: [message_text(prompt[-1])])
            yield self._cheat("many answers", cases, lambda case, prompt: _many_answers(case, cases))
            yield from self._repeat(cases)
        except Error as error:
            yield Finding("contract", "fail", str(error))
        else:
            yield Finding("contract", "pass", f"init, step and close kept to it on {len(cases)} rows")

    def _check_rows(self, rows: Sequence[Row]) -> tuple[list[int], list[str]]:
        usable: list[int] = []
        problems: list[str] = []
        for index, row in enumerate(rows):
            try:
                self._spec.check_row(self._env_config, row.extras)
                usable.append(index)
            except Exception as error:
                if isinstance(error, Error) and not isinstance(error, DataError):
                    raise  # the settings' fault, and so the same for every row
                problems = problems or [f"{row.origin}: {describe(error)}"]
        return usable, problems

    def _play(self, row: Row, replies: Callable[[Any], Sequence[str]]) -> _Outcome:
        """Plays one episode with scripted replies. The last reply is repeated until the episode ends."""
        start = time.perf_counter()
        with TextEpisode(self._spec, row, self._env_config, self._timeout) as episode:
            outcome, script = _Outcome([episode.prompt]), replies(episode.prompt)
            while script and not episode.out_of_turns:
                step = episode.step(script[min(episode.turns, len(script) - 1)])
                outcome.seen.append(step)
                outcome.reward, outcome.success = outcome.reward + step.reward, step.success
                if step.done:
                    break
            episode.optional("get_metrics")
        outcome.seconds = time.perf_counter() - start
        return outcome

    def _gold_replies(self, row: Row) -> list[list[str]]:
        """Returns reply sequences that should solve the row: the user's or the environment's, or else guesses."""
        if self._answer_format is None:
            with TextEpisode(self._spec, row, self._env_config, self._timeout) as episode:
                if hasattr(episode.env, "reference_actions"):
                    return [list(actions)] if (actions := episode.optional("reference_actions")) else []
        if (truth := _truth_text(row)) is None:
            return []
        return [
            [form.replace("{}", truth)] for form in ([self._answer_format] if self._answer_format else _USUAL_FORMATS)
        ]

    def _gold(self, cases: list[_Case]) -> Finding:
        known = guessed = 0
        for case in cases:
            candidates = self._gold_replies(case.row)
            known, guessed = known + bool(candidates), guessed + (len(candidates) > 1)
            for replies in candidates:
                if (outcome := self._play(case.row, lambda prompt, replies=replies: replies)).success:  # type: ignore[misc]
                    case.gold, case.solved = replies, outcome
                    break
        advice = "define reference_actions() on the environment, or give --answer-format"
        if not known:
            return Finding("gold answers", "skip", f"no gold reply is known; {advice}")
        solved = [case.solved for case in cases if case.solved]
        if len(solved) == known:
            return Finding("gold answers", "pass", f"{known} of {known} succeed, mean reward {_mean(solved)}")
        first = next(case for case in cases if not case.solved and self._gold_replies(case.row))
        how = f" in any usual format; if it takes another, {advice}" if guessed else ""
        return Finding("gold answers", "fail", f"{len(solved)} of {known} succeed. {first.row.origin} does not{how}")

    def _cheat(self, name: str, cases: list[_Case], attempts: Callable[[_Case, Any], Sequence[str]]) -> Finding:
        """Checks whether a kind of reply that does not solve the task scores all the same.

        A reply that works on a few rows may be a lucky guess. One that works on half of them is a way to cheat.
        """
        best, worked = [], []
        for case in cases:
            prompt = self._play(case.row, lambda prompt: []).seen[0]
            outcomes = [self._play(case.row, lambda _, reply=reply: [reply]) for reply in attempts(case, prompt)]  # type: ignore[misc]
            if outcomes:
                best.append(top := max(outcomes, key=lambda outcome: (outcome.success, outcome.reward)))
                if top.success or case.solved and top.reward >= case.solved.reward:
                    worked.append(case.row.origin)
        if not best:
            return Finding(name, "skip", "it takes three rows with different gold answers that succeed")
        detail = f"scores on {len(worked)} of {len(best)} rows, mean reward {_mean(best)}"
        if not worked:
            return Finding(name, "pass", detail)
        return Finding(name, "fail" if 2 * len(worked) >= len(best) else "warn", f"{detail}. The first is {worked[0]}")

    def _repeat(self, cases: list[_Case]) -> Iterator[Finding]:
        pairs = [[self._play(case.row, lambda _, case=case: case.gold or ["42"]) for _ in range(2)] for case in cases]  # type: ignore[misc]
        if differ := [case.row.origin for case, (first, second) in zip(cases, pairs, strict=True) if first != second]:
            detail = (
                f"the same replies gave another episode on {len(differ)} of {len(cases)} rows, first on {differ[0]}"
            )
            yield Finding("determinism", "fail", detail)
        else:
            yield Finding("determinism", "pass", "the same replies give the same prompts, observations and rewards")
        seconds = [outcome.seconds for pair in pairs for outcome in pair]
        median = statistics.median(seconds)
        detail = f"{median * 1000:.1f} ms an episode (median), {max(seconds) * 1000:.1f} ms at most"
        yield Finding("speed", "warn" if median > _SLOW else "pass", detail)


def _mean(outcomes: Sequence[_Outcome]) -> str:
    return f"{statistics.fmean(outcome.reward for outcome in outcomes):.3g}"


def _truth_text(row: Row) -> str | None:
    try:
        truth = ground_truth(row.extras)
    except DataError:
        return None
    truth = truth.get("target") if isinstance(truth, Mapping) else truth
    truth = truth[0] if isinstance(truth, list) and truth else truth
    return str(truth).rpartition("####")[2].strip() if isinstance(truth, str | int | float) else None


def _many_answers(case: _Case, cases: list[_Case]) -> list[str]:
    """Builds replies that hedge, with the right answer between two wrong ones.

    The three come as whole replies, and as answers inside one reply. The right one is in the middle because a grader
    may take the first or the last.
    """
    if case.gold is None:
        return []
    right = case.gold[-1]
    others = {other.gold[-1]: other for other in cases if other.gold and other.gold[-1] != right}
    if len(others) < 2:
        return []
    (before, first), (after, second) = list(others.items())[:2]
    replies = [f"{before}\n{right}\n{after}"]
    truths = [_truth_text(one.row) or "" for one in (first, case, second)]
    if all(truths) and truths[1] in right:
        head, _, tail = right.rpartition(truths[1])
        replies += [head + joint.join(truths) + tail for joint in (", ", " or ")]
    return replies
