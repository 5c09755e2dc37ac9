"""A tool that runs the model's Python in a sandbox."""

import textwrap

from skyrl_gym.sandbox.python import Sandbox
from skyrl_gym.tags import last_fenced
from skyrl_gym.tools.clipping import clip
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool


class PythonCodeExecutorToolGroup(ToolGroup):
    """Gives the model a `python` tool that runs in a sandbox. It refuses to be made where there is no sandbox."""

    def __init__(self, timeout: float = 10.0, *, sandbox: Sandbox | None = None) -> None:
        super().__init__("PythonCodeExecutorToolGroup")
        self.timeout, self.sandbox = timeout, sandbox or Sandbox()
        self.sandbox.require()

    @tool
    def python(self, code: str) -> str:
        """Runs a Python program and returns what it prints. Nothing is kept from one call to the next.

        Args:
            code: The whole program.
        """
        if code.lstrip().startswith("```"):
            code = last_fenced(code) or code
        result = self.sandbox.run(textwrap.dedent(code), timeout=self.timeout)
        output = clip((result.stdout + result.stderr).strip())
        if result.ok:
            return output or "(The program printed nothing.)"
        how = f"passed its limit on {result.limit}" if result.limit else f"ended with exit code {result.exit_code}"
        return ToolFailure(f"{output}\nError: the program {how}.".lstrip())
