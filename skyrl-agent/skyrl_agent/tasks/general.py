"""The general task: mathematics, code and questions, with whatever tools the task file gives."""

import shlex
from typing import Any, Literal, Self

from pydantic import model_validator

from skyrl_agent.config.section import Seconds
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.answers import HOW_TO_ANSWER, is_right, stated_answer, targets
from skyrl_agent.tasks.base import Assignment, Task
from skyrl_gym import make
from skyrl_gym.data import Row
from skyrl_gym.envs import resolve
from skyrl_gym.error import DataError
from skyrl_gym.sandbox import Sandbox, SessionSettings
from skyrl_gym.tags import after_thinking, last_fenced

MAX_ANSWER_BYTES = 2**20
_HOW_TO_SUBMIT = "End with your whole solution in one ```python code block."


class General(Task):
    grader: Literal["math", "qa", "code"] = "math"
    instruction: str | None = None
    answer_file: str | None = None  # in the workspace; it is graded in place of the last reply
    timeout: Seconds = 6.0  # for each run of the code
    sandbox: Sandbox = Sandbox()  # where the code is graded

    @model_validator(mode="after")
    def _no_idle_key(self) -> Self:
        if self.grader != "code" and (idle := sorted(self.model_fields_set & {"timeout", "sandbox"})):
            raise ValueError(f"{idle[0]} would have no effect, since the grader '{self.grader}' runs no code")
        return self

    @property
    def reads_workspace(self) -> bool:
        return self.answer_file is not None

    def require(self, sandbox: SessionSettings) -> None:
        if self.grader == "code":
            self.sandbox.require()

    def check(self, row: Row) -> None:
        if self.grader == "code":
            resolve(_code_env(row)).check_row(self._code_settings(), row.extras)
        else:
            targets(row)

    def set_up(self, runtime: Runtime, row: Row) -> Assignment:
        usual = _HOW_TO_SUBMIT if self.grader == "code" else HOW_TO_ANSWER
        if self.answer_file is not None:
            usual = f"Write your answer to the file {self.answer_file}."
        return Assignment(row.prompt, instruction=usual if self.instruction is None else self.instruction)

    def collect(self, runtime: Runtime, row: Row, reply: str) -> str:
        if self.answer_file is not None:
            written = runtime.workspace().run(
                f"head -c {MAX_ANSWER_BYTES} -- {shlex.quote(self.answer_file)}", timeout=20
            )
            return written.stdout.encode(errors="replace").decode().strip("\r\n") if written.ok else ""
        if self.grader == "code":
            return last_fenced(after_thinking(reply)) or ""
        return stated_answer(reply)

    def grade(self, runtime: Runtime, row: Row, submission: str) -> float:
        if self.grader != "code":
            return float(is_right(self.grader, submission.strip(), row))
        with make(_code_env(row), env_config=self._code_settings(), extras=row.extras) as env:
            env.init(row.prompt)
            return env.step(f"```python\n{submission}\n```")["reward"]

    def try_out(self, runtime: Runtime, row: Row, solved: bool) -> float:
        if self.grader != "code":
            return self.grade(runtime, row, str(targets(row)[0]) if solved else "")
        if not (solution := row.extras.get("canonical_solution")):
            raise DataError("the row has no 'canonical_solution' to try")
        return self.grade(runtime, row, (Assignment(row.prompt).question + solution) if solved else "")

    def _code_settings(self) -> dict[str, Any]:
        return {"sandbox": self.sandbox, "timeout": self.timeout}


def _code_env(row: Row) -> str:
    """Names the gym environment that grades this row. There is one for each of the two forms of code problem."""
    return "humaneval" if "test" in row.extras else "lcb"
