"""An environment for number problems with two tools: search and Python."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from pydantic import PositiveFloat

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput
from skyrl_gym.envs.gsm8k import GSM8kEnv
from skyrl_gym.envs.search import SearchSettings
from skyrl_gym.envs.task_env import finish
from skyrl_gym.envs.tool_env import ToolEnv
from skyrl_gym.graders.number import final_number, parse_number
from skyrl_gym.sandbox.python import Sandbox
from skyrl_gym.tools.core import ToolGroup
from skyrl_gym.tools.python import PythonCodeExecutorToolGroup


class SearchCodeSettings(SearchSettings):
    sandbox: Sandbox = Sandbox()
    python_timeout: PositiveFloat = 10.0  # seconds


class SearchCodeEnv(ToolEnv):
    """A problem with `<tool><search>` and `<tool><python>`, whose answer is one number in `<solution>`."""

    settings_class = SearchCodeSettings
    answer_tag = "solution"
    how_to_call = (
        "To search, write <tool><search>your query</search></tool>. To run Python, write "
        "<tool><python>your code</python></tool>. Then wait for the result."
    )
    how_to_answer = "Give your final answer as <solution>#### <number></solution>."

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> Fraction:
        return GSM8kEnv.read_truth(settings, extras)

    @classmethod
    def make_tools(cls, settings: Any, truth: Any) -> list[ToolGroup]:
        return [settings.search_tools(), PythonCodeExecutorToolGroup(settings.python_timeout, sandbox=settings.sandbox)]

    def grade(self, answer: str) -> BaseTextEnvStepOutput:
        return finish((final_number(answer) if "####" in answer else parse_number(answer)) == self.truth)

    def reference_actions(self) -> list[str]:
        return [f"<solution>#### {self.truth}</solution>"]
