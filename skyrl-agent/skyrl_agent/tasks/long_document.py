"""The task of answering a question about a document that is too long for the context."""

from typing import ClassVar

from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.answers import ShortAnswer
from skyrl_agent.tasks.base import Assignment
from skyrl_gym.data import Row
from skyrl_gym.error import DataError
from skyrl_gym.records import fold

_COLUMNS = ("document", "context")


class LongDocument(ShortAnswer):
    usual_agent: ClassVar[str] = "memagent"

    def check(self, row: Row) -> None:
        super().check(row)
        _document(row)

    def set_up(self, runtime: Runtime, row: Row) -> Assignment:
        return Assignment(row.prompt, instruction=self.instruction, document=_document(row))


def _document(row: Row) -> str:
    columns = {fold(name): value for name, value in row.extras.items()}
    for name in _COLUMNS:
        if isinstance(text := columns.get(name), str) and text.strip():
            return text
    raise DataError("the row needs its text in a column 'document' or 'context'; map one with data.columns")
