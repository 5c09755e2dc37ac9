"""The tool that searches the workspace's files for lines that match a pattern."""

import shlex

from pydantic import PositiveInt

from skyrl_agent.tools.shell import shown
from skyrl_gym.sandbox import Session
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool

_LINE_CHARACTERS = 300


class CodeSearch(ToolGroup):
    def __init__(self, workspace: Session, max_matches: PositiveInt = 50) -> None:
        super().__init__("CodeSearch")
        self._workspace, self._max_matches = workspace, max_matches

    @tool
    def search_code(self, pattern: str, path: str = ".", files: str = "*") -> str:
        """Finds the lines that match a pattern, with their files and line numbers.

        Args:
            pattern: An extended regular expression.
            path: The folder or file to search.
            files: Only files with such names, as in *.py.
        """
        grep = ["grep", "-rnHIE", "--exclude-dir=.git", f"--include={files}", f"--regexp={pattern}", "--", path]
        # Sorted, since the order of a folder differs from copy to copy.
        result = self._workspace.run(f"{shlex.join(grep)} | sort -t: -k1,1 -k2,2n | cut -c-{_LINE_CHARACTERS}")
        matches = [line.removeprefix("./") for line in result.stdout.split("\n") if line]
        if not matches and (result.stderr or result.limit):
            return ToolFailure(
                shown(f"Error: {result.stderr.strip() or f'it passed the limit on {result.limit}'}", 1000)
            )
        more = f"\n({len(matches) - self._max_matches} more)" if len(matches) > self._max_matches else ""
        return shown("\n".join(matches[: self._max_matches]), 100_000) + more or "No matches."
