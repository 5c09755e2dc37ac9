"""Reading and changing files. Each access is a command in the sandbox, so no path or link leads out of it."""

import shlex

from pydantic import PositiveInt

from skyrl_agent.tools.shell import shown
from skyrl_gym.sandbox import Session
from skyrl_gym.tools.core import ToolFailure, ToolGroup, tool

_AROUND = 3  # lines shown on each side of a change


class Editor(ToolGroup):
    def __init__(self, workspace: Session, max_lines: PositiveInt = 200, max_characters: PositiveInt = 16_000) -> None:
        super().__init__("Editor")
        self._workspace, self._max_lines, self._max_characters = workspace, max_lines, max_characters

    @tool
    def view(self, path: str, start: PositiveInt = 1) -> str:
        """Shows a file with line numbers, a page at a time, or lists a folder.

        Args:
            path: Absolute, or from the top of the workspace.
            start: The first line to show.
        """
        listing = self._workspace.run(f"test -d {shlex.quote(path)} && ls -Ap -- {shlex.quote(path)}")
        if listing.ok:
            return shown(listing.stdout.rstrip(), self._max_characters) or "(an empty folder)"
        if isinstance(text := self._read(path), ToolFailure):
            return text
        if "\0" in text:
            return ToolFailure("Error: that is a binary file.")
        lines = text.removesuffix("\n").split("\n")
        if start > len(lines):
            return ToolFailure(f"Error: the file has {len(lines)} lines.")
        end = start - 1 + self._max_lines
        return self._numbered(lines, start - 1, end) + (f"\n(of {len(lines)} lines)" if end < len(lines) else "")

    @tool
    def create(self, path: str, text: str) -> str:
        """Writes a whole file, and makes its folder if need be.

        Args:
            path: Absolute, or from the top of the workspace.
            text: All that the file is to hold.
        """
        return self._write(path, text) or f"Wrote {path}."

    @tool
    def replace(self, path: str, old: str, new: str) -> str:
        """Replaces text that occurs exactly once in a file.

        Args:
            path: Absolute, or from the top of the workspace.
            old: The exact text, with its white space.
            new: What takes its place.
        """
        if isinstance(text := self._read(path), ToolFailure):
            return text
        if old not in text and "\r\n" in text:  # the model cannot see the line ends
            old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
        at = text.find(old)
        if at < 0 or not old:
            return ToolFailure("Error: the old text is not in the file. Nothing was changed.")
        if text.find(old, at + 1) >= 0:
            return ToolFailure(
                "Error: the old text is in the file more than once; give more of it. Nothing was changed."
            )
        changed, line = text[:at] + new + text[at + len(old) :], text.count("\n", 0, at)
        around = self._numbered(changed.split("\n"), max(line - _AROUND, 0), line + new.count("\n") + 1 + _AROUND)
        return self._write(path, changed) or f"Changed {path}:\n{around}"

    def _read(self, path: str) -> str:
        result = self._workspace.run(f"cat < {shlex.quote(path)}", timeout=20)
        if result.limit:
            return ToolFailure(f"Error: reading the file passed the limit on {result.limit}.")
        return result.stdout if result.ok else _failure(path, result.stderr)

    def _write(self, path: str, text: str) -> ToolFailure | None:
        command = f'file={shlex.quote(path)}; mkdir -p -- "$(dirname -- "$file")" && cat > "$file"'
        result = self._workspace.run(command, stdin=text, timeout=20)
        return None if result.ok else _failure(path, result.stderr or f"the limit on {result.limit} was passed")

    def _numbered(self, lines: list[str], start: int, end: int) -> str:
        numbered = (f"{number}\t{line.removesuffix('\r')}" for number, line in enumerate(lines[start:end], start + 1))
        return shown("\n".join(numbered), self._max_characters)


def _failure(path: str, said: str) -> ToolFailure:
    return ToolFailure(shown(f"Error: {path}: {said.strip().rpartition(': ')[2]}", 1000))
