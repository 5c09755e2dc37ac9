"""The controller's file in a checkpoint."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from skyrl_train.checkpoints.versioned import parse_versioned
from skyrl_train.controller.ledger import Place, Ticket
from skyrl_train.controller.pacer import PacerState
from skyrl_train.dataset.order import Cursor
from skyrl_train.error import CheckpointError

FORMAT_VERSION = 1
FILE = "controller.json"


class ControllerState(BaseModel):
    """Episodes are not stored: what was in flight or waiting is owed, and starts again."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    cursor: Cursor
    owed: list[Ticket]
    order: list[int] | None
    pass_rates: dict[int, float]
    pacer: PacerState

    @model_validator(mode="after")
    def _rows_exist(self) -> Self:
        rows = range(self.cursor.rows)
        if len(set(self.owed)) < len(self.owed) or not all(ticket.row in rows for ticket in self.owed):
            raise ValueError("the owed rows are not the data's")
        if self.order is not None and sorted(self.order) != list(rows):
            raise ValueError("the order is not of the data's rows")
        return self

    @property
    def place(self) -> Place:
        return Place(self.cursor, self.owed, self.order)

    def write(self, checkpoint: Path) -> None:
        (checkpoint / FILE).write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        """A checkpoint without the file owes nothing."""
        path = checkpoint / FILE
        try:
            return parse_versioned(cls, path.read_bytes(), str(path))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
