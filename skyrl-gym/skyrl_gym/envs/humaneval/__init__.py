"""An environment in which the model writes a function and tests call it, in HumanEval's form."""

from collections.abc import Mapping
from typing import Any

from skyrl_gym.envs.base_text_env import BaseTextEnvStepOutput, ConversationType
from skyrl_gym.envs.lcb import CodeEnv
from skyrl_gym.envs.task_env import finish
from skyrl_gym.error import DataError
from skyrl_gym.graders.code import check_tests, passes_tests, runnable_stub
from skyrl_gym.tags import after_thinking, last_fenced


class HumanEvalEnv(CodeEnv):
    """A function to write, with the columns `test` and `entry_point`, answered with a code block."""

    stub = ""

    @classmethod
    def read_truth(cls, settings: Any, extras: Mapping[str, Any]) -> tuple[str, str]:
        if missing := [column for column in ("test", "entry_point") if column not in extras]:
            raise DataError(f"the row has no column '{missing[0]}'")
        check_tests(extras["test"], extras["entry_point"])
        return extras["test"], extras["entry_point"]

    def init(self, prompt: ConversationType) -> tuple[ConversationType, dict[str, Any]]:
        shown = str(prompt[-1].get("content"))
        for stub in (self.extras.get("stub"), shown, last_fenced(shown)):
            if isinstance(stub, str) and "def " in stub and runnable_stub(stub):
                self.stub = stub
                break
        return super().init(prompt)

    def step(self, action: str) -> BaseTextEnvStepOutput:
        reply, settings = after_thinking(action), self.settings
        code = last_fenced(reply) or reply
        return finish(
            passes_tests(code, *self.truth, stub=self.stub, sandbox=settings.sandbox, timeout=settings.timeout)
        )
