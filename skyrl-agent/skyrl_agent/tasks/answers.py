"""Tasks that end with a short answer."""

import re
import reprlib
from typing import Any, Literal

from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Task
from skyrl_gym.data import Row
from skyrl_gym.envs.base_text_env import ground_truth
from skyrl_gym.error import DataError
from skyrl_gym.graders.math import final_answer, math_equal
from skyrl_gym.graders.number import final_number, gold_number, parse_number
from skyrl_gym.graders.qa import qa_match
from skyrl_gym.tags import after_thinking, last_tagged

HOW_TO_ANSWER = "End with your answer in <answer></answer>."
_NUMBER = re.compile(r"-?\$?(\d{1,3}(,\d{3})+|\d*)\.?\d*")  # and not a list, an interval or a factorial
# In a sentence the words around a number do not change it. These do.
_MATHEMATICS = re.compile(r"[\\+^/√π]|\d *!|\d *\*+ *\w|(?<![\w'’])([b-zB-HJ-Z]|ln|log|exp|sqrt|sin|cos|tan|pi)\b")


class ShortAnswer(Task):
    grader: Literal["math", "qa"] = "qa"
    instruction: str = HOW_TO_ANSWER

    def check(self, row: Row) -> None:
        targets(row)

    def collect(self, runtime: Runtime, row: Row, reply: str) -> str:
        return stated_answer(reply)

    def grade(self, runtime: Runtime, row: Row, submission: str) -> float:
        return float(is_right(self.grader, submission, row))

    def try_out(self, runtime: Runtime, row: Row, solved: bool) -> float:
        return self.grade(runtime, row, str(targets(row)[0]) if solved else "")


def stated_answer(reply: str) -> str:
    r"""Extracts the answer: what is in `<answer>`, else in `\boxed{}` or after `Answer:`, else the whole reply."""
    reply = after_thinking(reply)
    tagged = last_tagged(reply, "answer")
    return (final_answer(reply) or reply if tagged is None else final_answer(tagged) or tagged).strip()


def is_right(grader: str, answer: str, row: Row) -> bool:
    if grader == "qa":
        return qa_match(answer, map(str, targets(row)))
    return any(_same_value(answer, target) for target in targets(row))


def targets(row: Row) -> list[Any]:
    truth = ground_truth(row.extras)
    given = truth.get("target") if isinstance(truth, dict) else truth
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(one, str | int | float) and str(one).strip() for one in listed):
        raise DataError(f"the ground truth must be an answer or a list of answers, not {reprlib.repr(truth)}")
    return listed


def _same_value(answer: str, target: Any) -> bool:
    if "####" in answer:
        return (value := final_number(answer)) is not None and value == gold_number(target)
    gold = gold_number(target) if "####" in str(target) or _NUMBER.fullmatch(str(target).strip()) else None
    if gold is None:
        return math_equal(answer, target)
    is_sentence = " " in answer and not _MATHEMATICS.search(answer)
    return parse_number(answer) == gold if is_sentence else math_equal(answer, str(gold))
