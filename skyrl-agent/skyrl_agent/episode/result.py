"""The result of an episode, and saving and loading it as JSON."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pydantic

from skyrl_gym.error import DataError
from skyrl_gym.rollout import Context, Failure, Sample, Trajectory, Turn

VERSION = 1
MAX_FILE_BYTES = 2**30
OUTCOMES = ("solved", "wrong", "cut", "failed")


@dataclass
class Result:
    trajectory: Trajectory = field(default_factory=Trajectory)
    submission: str | None = None  # what was graded: an answer, or a patch
    reward: float | None = None  # None: it could not be scored
    log: str = ""  # the grader's, unless the episode succeeded

    @property
    def outcome(self) -> Literal["solved", "wrong", "cut", "failed"]:
        if self.trajectory.failure is not None:
            return "failed"
        if self.trajectory.success:
            return "solved"
        return "wrong" if self.trajectory.ended_by == "done" else "cut"

    def score(self, reward: float, success: bool) -> None:
        """Records the grade. A chat API gives no tokens, so its episode gets a turn without any to hold the reward."""
        self.reward, self.trajectory.success = reward, success
        if not self.trajectory.turns:
            self.trajectory.turns.append(Turn(Context([]), Sample([], [], [], "stop")))
        self.trajectory.turns[-1].reward = reward

    def cut(self, ended_by: Any, masked: bool) -> None:
        self.trajectory.ended_by, self.trajectory.masked = ended_by, masked

    def fail(self, failure: Failure) -> None:
        self.trajectory.ended_by, self.trajectory.failure, self.trajectory.success = "failure", failure, False

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, "outcome": self.outcome, **dataclasses.asdict(self)}


def write_whole(path: Path, text: str) -> None:
    """Writes a text file atomically: whenever the process dies, no partial file is left at `path`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise DataError(f"cannot write {path}: {error.strerror}") from None


def save_result(result: Result, path: Path) -> None:
    write_whole(path, json.dumps(result.to_json(), default=str))


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path} is larger than 1 GiB")
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    version = stored.get("version") if isinstance(stored, dict) else None
    if version != VERSION:
        raise DataError(f"{path} has the version {version!r}, and this skyrl-agent reads version {VERSION}")
    return stored


def changed_keys(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def load_result(path: str | os.PathLike[str]) -> Result:
    """Reads an episode that `skyrl-agent run` or `skyrl-agent proxy` saved."""
    stored = read_versioned(Path(path))
    if "trajectory" not in stored:
        raise DataError(f"{path} is not an episode: it has no 'trajectory'")
    try:
        result = _READER.validate_python(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise DataError(f"{path} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    if result.reward is not None and not result.trajectory.turns:  # as earlier releases saved a chat API's episode
        result.score(result.reward, result.trajectory.success)
    return result


_READER = pydantic.TypeAdapter(Result)
