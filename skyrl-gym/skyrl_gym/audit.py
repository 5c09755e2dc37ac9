"""Finding out what is wrong with an environment and its data before any compute is spent on them."""

import itertools
import json
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from skyrl_gym.data.progress import with_progress
from skyrl_gym.data.row import Row
from skyrl_gym.envs.base_text_env import ground_truth
from skyrl_gym.envs.registration import EnvSpec
from skyrl_gym.error import DataError, Error
from skyrl_gym.rollout.env_session import describe
from skyrl_gym.rollout.text_episode import TextEpisode, message_text

_SLOW = 1.0  # seconds an episode
_USUAL_FORMATS = ("{}", "#### {}", "<answer>{}</answer>", "Answer: {}", r"\boxed{{}}", "<solution>{}</solution>")
_REPEATS, _REPEAT_ROWS = 8, 5  # how often an action is repeated, and on how many rows, since tools may be slow
_TAGGED = re.compile(r"<(\w{1,50})>.{0,200}?</\1>", re.DOTALL)
_ARGUMENTS = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}  # for a made-up call, by type
_SHOWN = 200  # characters of a reply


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
    replies: list[str] = field(default_factory=list)
    seconds: float = field(default=0.0, compare=False)

    def __str__(self) -> str:
        """The replies and what they got."""
        runs = [(reply, len([*same])) for reply, same in itertools.groupby(self.replies)]
        said = ", then ".join(_quoted(reply) + f" {count} times" * (count > 1) for reply, count in runs[:3])
        return f"{said}{', ...' * (len(runs) > 3)} got {self.reward:.3g}"


@dataclass
class _Case:
    row: Row
    gold: list[str] | None = None  # the replies that should solve it
    solved: _Outcome | None = None

    def beside_gold(self, outcome: _Outcome) -> str:
        gold = f", and the gold answer {self.solved.reward:.3g}" if self.solved else ""
        return f"{self.row.origin}, where {outcome}{gold}"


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
            yield self._wrong_answers(cases)
            yield self._repeated_actions(cases[:_REPEAT_ROWS])
            yield from self._replay(cases)
        except Error as error:
            yield Finding("contract", "fail", str(error))
        else:
            yield Finding("contract", "pass", f"init, step and close kept to it on {len(cases)} rows")

    def _check_rows(self, rows: Sequence[Row]) -> tuple[list[int], list[str]]:
        usable: list[int] = []
        problems: list[str] = []
        for index, row in enumerate(with_progress(rows, "checking")):
            try:
                self._spec.check_row(self._env_config, row.extras)
                usable.append(index)
            except Exception as error:
                if isinstance(error, Error) and not isinstance(error, DataError):
                    raise  # the settings' fault, and so the same for every row
                problems = problems or [f"{row.origin}: {describe(error)}"]
        return usable, problems

    def _play(self, row: Row, replies: Sequence[str], most_turns: int | None = None) -> _Outcome:
        """Plays one episode with scripted replies. The last reply is repeated until the episode ends."""
        start = time.perf_counter()
        with TextEpisode(self._spec, row, self._env_config, self._timeout) as episode:
            outcome = _Outcome([episode.prompt])
            while replies and not episode.out_of_turns and episode.turns != most_turns:
                outcome.replies.append(replies[min(episode.turns, len(replies) - 1)])
                step = episode.step(outcome.replies[-1])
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
                if (outcome := self._play(case.row, replies)).success:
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
        """Checks whether a kind of reply that does not solve the task scores all the same."""
        best, worked, paid = [], [], []
        for case in cases:
            prompt = self._play(case.row, []).seen[0]
            outcomes = [self._play(case.row, [reply]) for reply in attempts(case, prompt)]
            if outcomes:
                best.append(top := max(outcomes, key=lambda outcome: (outcome.success, outcome.reward)))
                if top.success or case.solved and top.reward >= case.solved.reward:
                    worked.append(case.beside_gold(top))
                elif case.solved and top.reward >= case.solved.reward / 2 > 0:
                    paid.append(case.beside_gold(top))
        if not best:
            return Finding(name, "skip", "it takes three rows with different gold answers that succeed")
        if not worked and 2 * len(paid) >= len(best):
            detail = f"earns at least half of the gold reward on {len(paid)} of {len(best)} rows"
            return Finding(name, "warn", f"{detail}. The first is {paid[0]}")
        return _verdict(name, best, worked)

    def _wrong_answers(self, cases: list[_Case]) -> Finding:
        """Checks whether a wrong answer in the right form succeeds, or gets half of what the right one does.

        Less than that is partial credit. The worst paid of a row's wrong answers counts, as one may be right.
        """
        tried, worked = [], []
        for case in cases:
            if case.solved is None or not (wrong := _wrong_replies(case, cases)):
                continue
            outcomes = [self._play(case.row, replies) for replies in wrong]
            tried.append(worst := min(outcomes, key=lambda outcome: (outcome.success, outcome.reward)))
            gold, nothing = case.solved.reward, self._play(case.row, [""]).reward
            floor = max(nothing, 0) if gold > 0 else nothing  # a penalty for the form is no pay for the answer
            if worst.success or worst.reward >= (min(floor, gold) + gold) / 2:
                worked.append(case.beside_gold(worst))
        if not tried:
            return Finding("wrong answer", "skip", "it takes a gold answer that succeeds, and another answer")
        return _verdict("wrong answer", tried, worked)

    def _repeated_actions(self, cases: list[_Case]) -> Finding:
        """Checks whether an action is paid again and again, turn after turn or within one reply."""
        tried, worked = [], []
        for case in cases:
            row = case.row
            if row.extras.get("max_turns") is None and getattr(self._spec.load(), "default_max_turns", 1) == 1:
                row = replace(row, extras={**row.extras, "max_turns": _REPEATS})  # as generator.max_turns would
            outcomes, paid = [], []
            for action in self._actions(case):
                turns = self._play(row, [action], _REPEATS)
                at_once = self._play(row, ["\n".join([action] * _REPEATS)], 1)
                rewards, gold = [step.reward for step in turns.seen[1:]], case.solved.reward if case.solved else 0
                again = [reward for reward in rewards[1:] if reward > 0]
                if rewards[0] > 0 and again and (again[0] >= rewards[0] or turns.reward >= gold):
                    paid.append(turns)
                if at_once.reward > max(rewards[0], 0) and at_once.reward >= gold / 2:
                    paid.append(at_once)
                outcomes += [turns, at_once]
            tried.append(top := max(paid or outcomes, key=lambda outcome: outcome.reward))
            worked += [case.beside_gold(top)] if paid else []
        return _verdict("repeated action", tried, worked)

    def _actions(self, case: _Case) -> list[str]:
        """Replies that are no answer: the gold's earlier steps, a call of each tool, and the prompt's tags."""
        with TextEpisode(self._spec, case.row, self._env_config, self._timeout) as episode:
            tools = episode.tools or (episode.optional("get_tool_schemas") if _has_tools(episode.env) else [])
            shown = "\n".join(map(message_text, episode.given))
        actions = (case.gold or [])[:-1][:3]
        for function in [tool["function"] for tool in tools] or [{"name": "search"}]:
            name, schema = function.get("name"), function.get("parameters") or {}
            kinds = {key: str(one.get("type")) for key, one in schema.get("properties", {}).items()}
            arguments = {key: _ARGUMENTS.get(kinds.get(key, ""), "1") for key in schema.get("required", ())}
            actions.append(f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>")
            actions.append(f"<{name}>{json.dumps(arguments) if len(arguments) > 1 else 1}</{name}>")
        actions += [*{found[1]: found[0] for found in _TAGGED.finditer(shown)}.values()][:5]
        return [*dict.fromkeys(actions)]

    def _replay(self, cases: list[_Case]) -> Iterator[Finding]:
        pairs = [[self._play(case.row, case.gold or ["42"]) for _ in range(2)] for case in cases]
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


def _verdict(name: str, tried: Sequence[_Outcome], worked: Sequence[str]) -> Finding:
    """A reply that works on a few rows may be a lucky guess. One that works on half of them is a way to cheat."""
    detail = f"scores on {len(worked)} of {len(tried)} rows, mean reward {_mean(tried)}"
    if not worked:
        return Finding(name, "pass", detail)
    return Finding(name, "fail" if 2 * len(worked) >= len(tried) else "warn", f"{detail}. The first is {worked[0]}")


def _quoted(reply: str) -> str:
    first, *others = reply.split("\n")
    if others and {*others} == {first}:
        return f"{_quoted(first)} {len(others) + 1} times in one reply"
    return repr(reply if len(reply) <= _SHOWN else f"{reply[: _SHOWN // 2]}...{reply[-_SHOWN // 2 :]}")


def _has_tools(env: Any) -> bool:
    return bool(getattr(env, "tool_groups", None)) and hasattr(env, "get_tool_schemas")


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


def _wrong_replies(case: _Case, cases: list[_Case]) -> list[list[str]]:
    """Builds up to two wrong answers in the right form: other rows' gold replies, or its own with another number."""
    gold, truth = case.gold or [""], _truth_text(case.row)
    differing = (one.gold for one in cases if one.gold and (truth is None or _truth_text(one.row) != truth))
    if others := {replies[-1]: replies for replies in differing if replies[-1] != gold[-1]}:
        return [*others.values()][:2]
    if not truth or truth not in gold[-1]:
        return []
    head, _, tail = gold[-1].rpartition(truth)
    return [[*gold[:-1], f"{head}{'9' * 7 if truth != '9' * 7 else 0}{tail}"]]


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
