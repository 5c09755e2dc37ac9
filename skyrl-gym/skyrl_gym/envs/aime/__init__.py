"""An environment for competition mathematics problems."""

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveFloat

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ground_truth
from skyrl_gym.envs.task_env import TaskEnv, finish, unusable_truth
from skyrl_gym.graders.math import final_answer, math_equal
from skyrl_gym.graders.number import MAX_ANSWER_LENGTH
from skyrl_gym.settings import Settings


class AIMESettings(Settings):
    timeout: PositiveFloat = 10.0  # seconds, for a symbolic comparison


class AIMEEnv(TaskEnv):
    r"""A mathematics problem, answered with `Answer: ...` or `\boxed{...}`."""

    settings_class = AIMESettings
    instruction = "Think step by step, then give the final answer on its own line as: Answer: <answer>"
    instruction_marks = ("Answer:", r"\boxed")

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> str | int | float:
        truth = ground_truth(extras)
        if isinstance(truth, str) and r"\boxed" in truth:
            truth = final_answer(truth)
        elif isinstance(truth, str):
            truth = truth.rpartition("####")[2].strip()
        usable = type(truth) in (str, int, float) and truth == truth  # NaN is how pandas writes an empty cell
        if not usable or not 0 < len(str(truth).strip()) <= MAX_ANSWER_LENGTH:
            raise unusable_truth(truth, r"a number, an expression, or a solution that ends in \boxed{...} or ####")
        return truth

    def step(self, action: str) -> BaseTextEnvStepOutput:
        answer = final_answer(action)
        right = answer is not None and math_equal(answer, self.truth, timeout=self.settings.timeout)
        return finish(right, 1.0 if right else -1.0)

    def reference_actions(self) -> list[str]:
        return [rf"\boxed{{{self.truth}}}"]
