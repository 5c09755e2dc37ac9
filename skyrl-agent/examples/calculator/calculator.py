"""Word problems with numbers too large for a small model's head, and a calculator to ask."""

import operator
import random
import re
from collections.abc import Iterator
from typing import Any

from skyrl_agent import Runtime, Task
from skyrl_gym.data import Row
from skyrl_gym.envs.base_text_env import ground_truth
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
QUESTIONS = [
    ("A crate holds {a} eggs. How many eggs are in {b} crates?", "*"),
    ("A farm has {a} rows of {b} trees. How many trees has it?", "*"),
    ("Joe has {a} stamps and buys {b} more. How many has he now?", "+"),
    ("A train carries {a} men and {b} women. How many people is that?", "+"),
    ("A baker made {a} rolls and sold {b}. How many are left?", "-"),
    ("A road is {a} km long, and we drove {b} km. How far is still to go?", "-"),
]


class Calculator(ToolGroup):
    @tool
    def calc(self, expression: str) -> int | str:
        """Adds, subtracts or multiplies two whole numbers.

        Args:
            expression: Such as 52+19.
        """
        found = re.fullmatch(r"\s*(\d{1,12})\s*([-+*])\s*(\d{1,12})\s*", expression)
        return OPERATIONS[found[2]](int(found[1]), int(found[3])) if found else ToolFailure("Write it like 52+19.")


class WordProblems(Task):
    def grade(self, runtime: Runtime, row: Row, submission: str) -> float:
        """The last number of the last reply is the answer."""
        return float("<calc>" not in submission and re.findall(r"-?\d+", submission)[-1:] == [ground_truth(row.extras)])

    @classmethod
    def generate_rows(cls, split: str, count: int | None) -> Iterator[dict[str, Any]]:
        """No pair of numbers is in both splits."""
        pairs = [(a, b) for a in range(200, 1000) for b in range(100, a)]
        random.Random(0).shuffle(pairs)
        for index, (a, b) in enumerate((pairs[:1000] if split == "validation" else pairs[1000:])[: count or 1000]):
            question, sign = QUESTIONS[index % len(QUESTIONS)]
            yield {"prompt": question.format(a=a, b=b), "ground_truth": str(OPERATIONS[sign](a, b))}
