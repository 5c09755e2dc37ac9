"""Says so when the temporary folder cannot take a file, and which folder that is."""

import os
import tempfile


def no_room(what: str, error: OSError) -> str:
    """The message for an error in writing `what` to the temporary folder."""
    folder = tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp"  # `gettempdir` raises if none can be written in
    return (
        f"cannot keep {what} in the temporary folder {folder}: {error.strerror or error}. "
        "Free some space there, or set TMPDIR to another folder"
    )
