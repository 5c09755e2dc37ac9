"""An environment that asks for the smallest of three numbers, which a small model learns in minutes."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ground_truth
from skyrl_gym.envs.generated import draw
from skyrl_gym.envs.task_env import TaskEnv, finish, unusable_truth
from skyrl_gym.graders.number import gold_number, parse_number
from skyrl_gym.tags import after_thinking

# A sign or a fractional part belongs to the number, so that neither -17 nor 17.5 passes for 17.
_FIRST_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_QUESTION = re.compile(r"Which number is the smallest: \d+, \d+ or \d+\?")  # repeating it is no answer


class SmallestNumberEnv(TaskEnv):
    """Which of three two-digit numbers is the smallest? The reply's first number counts."""

    never_blocks = True

    @classmethod
    def generate_rows(cls, split: str, count: int | None) -> Iterator[dict[str, Any]]:
        for numbers, rng in draw(list(itertools.combinations(range(10, 100), 3)), split, count):
            first, second, third = rng.sample(numbers, 3)
            yield {
                "prompt": f"Which number is the smallest: {first}, {second} or {third}?",
                "reward_spec": {"method": "rule", "ground_truth": str(min(numbers))},
            }

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> int:
        truth = ground_truth(extras)
        number = gold_number(truth)
        if number is None or number.denominator != 1:
            raise unusable_truth(truth, "a whole number")
        return int(number)

    def step(self, action: str) -> BaseTextEnvStepOutput:
        first = _FIRST_NUMBER.search(_QUESTION.sub("", after_thinking(action)))
        return finish(first is not None and parse_number(first[0]) == self.truth)

    def reference_actions(self) -> list[str]:
        return [str(self.truth)]
