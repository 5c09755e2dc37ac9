"""A run's folder, which one process holds and a later one may go on with."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from skyrl_agent.config.schema import TaskFile
from skyrl_agent.episode.result import VERSION, Result, load_result, read_versioned, write_whole
from skyrl_gym.data import Row
from skyrl_gym.error import ConfigError, DataError

# These decide when and where episodes run, or serve training, and change no episode of an evaluation.
_INCIDENTAL = {
    "dispatcher": True,
    "trainer": True,
    "data": True,  # the rows themselves are compared
    "backend": {"url", "api_key_env"},
    "generator": {
        "set_up_timeout",
        "sample_timeout",
        "tool_timeout",
        "grade_timeout",
        "temperature",
        "n_samples_per_prompt",
    },
}


@contextlib.contextmanager
def held(folder: Path) -> Iterator[Path]:
    """Gives the folder of its episodes."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        if folder.exists() and not (folder / "episodes").is_dir() and any(folder.iterdir()):
            raise ConfigError(f"{folder} holds other files; give an empty or new folder as --output-dir")
        (folder / "episodes").mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise ConfigError(f"another process is using {folder}") from None
    except OSError as error:
        raise ConfigError(f"cannot write in {folder}: {error.strerror}") from None
    try:
        yield folder / "episodes"
    finally:
        lock.release()


def claim(folder: Path, file: TaskFile, rows: Sequence[Row]) -> None:
    """Writes `run.json`, or checks that the episodes which are there belong to this run."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps([row.prompt, row.extras], default=str).encode())
    settings = json.loads(json.dumps(file.model_dump(exclude=_INCIDENTAL), default=str))  # type: ignore[arg-type]
    settings["sandbox"]["variables"] = sorted(settings["sandbox"]["variables"])  # their values may be secret
    model = Path(file.generator.model or "").glob("*.safetensors") if file.generator.model else ()
    settings["weights"] = {path.name: path.stat().st_mtime_ns for path in model}  # training rewrites an export in place
    ours, path = {"version": VERSION, "rows": digest.hexdigest(), **settings}, folder / "run.json"
    if any((folder / "episodes").glob("*.json")):
        theirs = read_versioned(path) if path.exists() else {}
        if changed := [key for key in ours if ours[key] != theirs.get(key)]:
            what = f"a run with other {', '.join(changed)}" if theirs else "something else"
            raise ConfigError(f"{folder} holds the episodes of {what}; give another --output-dir, or remove it")
    write_whole(path, json.dumps(ours, indent=2) + "\n")


def finished(path: Path) -> Result | None:
    """An episode that need not be played again. One that could not be scored gets another try."""
    if not path.exists():
        return None
    try:
        result = load_result(path)
    except DataError as error:
        raise DataError(f"{error}. Remove the file to play that episode again") from None
    return None if result.outcome == "failed" else result
