"""A temporary folder that cannot take a file is named."""

import contextlib
import json
import resource
import tempfile

import pytest

from skyrl_gym.data import read_rows
from skyrl_gym.error import DataError, SandboxError
from skyrl_gym.sandbox import Sandbox


@pytest.fixture
def no_room(tmp_path, monkeypatch):
    """Within it, no file grows past 4 KiB, and the temporary folder is `tmp_path`."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    @contextlib.contextmanager
    def limited():
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


@pytest.mark.parametrize("rows", [50, 3000])  # the fewer fail only when the last of them are flushed
def test_for_rows(no_room, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("skyrl_gym.data.row._IN_MEMORY", 1000)
    (tmp_path / "rows.jsonl").write_text((json.dumps({"prompt": "Say something."}) + "\n") * rows)
    with pytest.raises(DataError, match=f"temporary folder {tmp_path}: .* set TMPDIR"), no_room():
        read_rows(tmp_path / "rows.jsonl")


def test_for_a_programs_input(no_room, tmp_path):
    Sandbox().require()
    with pytest.raises(SandboxError, match=f"temporary folder {tmp_path}: .* set TMPDIR"), no_room():
        Sandbox().run("", stdin="1" * 10_000)
