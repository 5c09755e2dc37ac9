"""A shell that keeps its folder, variables and jobs from call to call."""

from pydantic import PositiveFloat, PositiveInt

from skyrl_gym.sandbox import Session
from skyrl_gym.tools import clip
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool


def shown(text: str, limit: int) -> str:
    """Clips a tool's output to `limit`, and replaces the characters that a tokenizer cannot take."""
    return clip(text, limit).encode(errors="replace").decode()


class Shell(ToolGroup):
    def __init__(
        self, workspace: Session, timeout: PositiveFloat = 120.0, max_characters: PositiveInt = 10_000
    ) -> None:
        super().__init__("Shell")
        self._workspace, self._timeout, self._max_characters = workspace, timeout, max_characters

    @tool
    def bash(self, command: str) -> str:
        """Runs a command in a shell that keeps its folder and variables between calls. There is no network.

        Args:
            command: It gets no input, so it must not be interactive.
        """
        result = self._workspace.shell(command, timeout=self._timeout)
        output = shown(result.stdout.rstrip(), self._max_characters)
        if result.limit:
            return ToolFailure(
                f"{output}\nError: the command passed its limit on {result.limit}. The shell was restarted.".lstrip()
            )
        if result.exit_code:
            return ToolFailure(f"{output}\n(exit code {result.exit_code})".lstrip())
        return output or "(no output)"
