"""Reading a stored JSON file that says which version of its format it has."""

import json

from pydantic import BaseModel

from skyrl_train.error import CheckpointError

MOVE_AWAY = "Move this checkpoint out of its folder to go on from an earlier one"


def parse_versioned[Stored: BaseModel](kind: type[Stored], data: bytes, name: str, mend: str = MOVE_AWAY) -> Stored:
    """Parses a stored JSON file, and refuses a version of its format that we do not know.

    The default of `kind.format_version` is the newest that we read. `mend` is the advice for a damaged file.
    """
    known = kind.model_fields["format_version"].default
    try:
        stored = json.loads(data)
        if (version := stored["format_version"]) not in range(1, known + 1):
            raise CheckpointError(
                f"{name} has format version {version}, and this skyrl-train reads {known}; upgrade it"
            )
        return kind.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{name} is damaged. {mend}") from error
