"""Environments for word problems whose answer is one number."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ground_truth
from skyrl_gym.envs.task_env import TaskEnv, finish, respond, unusable_truth
from skyrl_gym.graders.number import final_number, gold_number


class GSM8kEnv(TaskEnv):
    """A word problem, answered with `#### <number>`."""

    never_blocks = True
    instruction = "Think step by step, then give the final answer on its own line as: #### <number>"
    instruction_marks = ("####",)

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> Fraction:
        truth = ground_truth(extras)
        if (number := gold_number(truth)) is None:
            raise unusable_truth(truth, "one number, or a solution that ends in '#### <number>'")
        return number

    def step(self, action: str) -> BaseTextEnvStepOutput:
        return finish(final_number(action) == self.truth)

    def reference_actions(self) -> list[str]:
        return [f"#### {self.truth}"]


class GSM8kMultiTurnEnv(GSM8kEnv):
    """A word problem that is asked again after a wrong answer."""

    never_blocks = True
    default_max_turns = 5

    def step(self, action: str) -> BaseTextEnvStepOutput:
        self.turns += 1
        answer = final_number(action)
        if answer == self.truth:
            return finish(True)
        reward = 0.0 if answer is None else 0.2 / self.max_turns
        if self.turns >= self.max_turns:
            return finish(False, reward)
        verdict = "I found no final answer." if answer is None else "That is not right."
        return respond(f"{verdict} Try again, and end with: #### <number>", reward)

    def get_metrics(self) -> dict[str, Any]:
        return {"turns": self.turns}
