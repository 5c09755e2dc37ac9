"""An environment for programming problems in LiveCodeBench's form."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ground_truth
from skyrl_gym.envs.task_env import TaskEnv, finish, unusable_truth
from skyrl_gym.graders.code import TOLERANCE, passes_cases_within, read_cases
from skyrl_gym.sandbox.python import Sandbox
from skyrl_gym.settings import Settings
from skyrl_gym.tags import after_thinking, last_fenced


class CodeSettings(Settings):
    sandbox: Sandbox = Sandbox()
    timeout: PositiveFloat = 6.0  # seconds, for each run


class LCBSettings(CodeSettings):
    tolerance: NonNegativeFloat = TOLERANCE  # of a real number, absolute or relative


class CodeEnv(TaskEnv):
    """The base class of environments that run the model's code. It refuses to start where there is no sandbox."""

    settings_class = CodeSettings
    instruction = "Give your solution in one ```python code block."
    instruction_marks = ("```",)

    def __init__(self, env_config: Mapping[str, Any] | None = None, extras: Mapping[str, Any] | None = None) -> None:
        super().__init__(env_config, extras)
        self.settings.sandbox.require()

    @classmethod
    def check_row(cls, env_config: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        cls(env_config, extras)

    def reference_actions(self) -> list[str] | None:
        solution = self.extras.get("canonical_solution")
        return [f"```python\n{solution}\n```"] if solution else None


class LCBEnv(CodeEnv):
    """A programming problem with input and output cases, answered with a code block."""

    settings_class = LCBSettings

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> Any:
        cases = ground_truth(extras)
        try:
            cases = json.loads(cases) if isinstance(cases, str) else cases
        except (ValueError, RecursionError):
            raise unusable_truth(cases, "a JSON list of test cases") from None
        read_cases(cases)
        return cases

    def step(self, action: str) -> BaseTextEnvStepOutput:
        code, settings = last_fenced(after_thinking(action)), self.settings
        return finish(
            code is not None
            and passes_cases_within(settings.tolerance, code, self.truth, settings.sandbox, settings.timeout)
        )
