"""An evaluation's output folder. One process locks it at a time, and a later one may resume the run in it."""

import contextlib
import datetime
import hashlib
import inspect
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from skyrl_agent.config.schema import TaskFile
from skyrl_agent.config.section import beside
from skyrl_agent.episode.result import VERSION, Result, changed_keys, load_result, read_versioned, write_whole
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
        "env_workers",
        "env_memory_gb",
        "temperature",
        "n_samples_per_prompt",
    },
}
_READ_FILES = ("corpus", "files")  # not any key that names a file, since a part may write to one


@contextlib.contextmanager
def held(folder: Path) -> Iterator[Path]:
    """Creates and locks a run's folder for the length of the block, and yields the subfolder for its episodes."""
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


def claim(folder: Path, file: TaskFile, rows: Sequence[Row]) -> datetime.date:
    """Writes `run.json`, or checks that the episodes which are there belong to this run.

    It returns the day that the run began, which is what a chat template is told from then on.
    """
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps([row.prompt, row.extras], default=str).encode())
    settings = file.for_comparison(exclude=_INCIDENTAL)
    if file.sandbox.variables:
        settings["sandbox"]["variables"] = sorted(file.sandbox.variables)  # their values may be secret
    model = Path(file.generator.model or "").glob("*.safetensors") if file.generator.model else ()
    settings["weights"] = {path.name: path.stat().st_mtime_ns for path in model}  # training rewrites an export in place
    settings["files"] = _file_digests(file)
    ours, path = {"version": VERSION, "rows": digest.hexdigest(), **settings}, folder / "run.json"
    date = datetime.date.today()
    if episodes := list((folder / "episodes").glob("*.json")):
        theirs = read_versioned(path) if path.exists() else {}
        with contextlib.suppress(KeyError, TypeError, ValueError):  # an older run has none
            date = datetime.date.fromisoformat(theirs.pop("date"))
        changed = changed_keys(ours, theirs)
        # Failures are played again in any case, so mending what broke them all needs no new folder.
        if changed and (not theirs or any(read_versioned(one).get("outcome") != "failed" for one in episodes)):
            what = f"a run with other {', '.join(changed)}" if theirs else "something else"
            raise ConfigError(f"{folder} holds the episodes of {what}; give another --output-dir, or remove it")
    write_whole(path, json.dumps(ours | {"date": str(date)}, indent=2) + "\n")
    return date


def _file_digests(file: TaskFile) -> dict[str, str]:
    """Hashes the files that a run depends on, so that resuming can notice a change.

    They are the source files of the user's classes, and the files that the agent, task and tools read. Modules that a
    class imports are not covered.
    """
    paths = {}
    for choice in (file.agent, file.task, *file.tools):
        if ":" in choice.name:
            module = inspect.getmodule(choice.find("class", {}, file.folder))
            paths[choice.name] = getattr(module, "__file__", None) or ""
        for key in _READ_FILES:
            value = getattr(choice, key, ())
            names = value if isinstance(value, list | tuple) else [value]
            paths |= {name: os.path.expanduser(beside(file.folder, name)) for name in names if isinstance(name, str)}
    return {name: _digest(path) for name, path in paths.items() if os.path.isfile(path)}


def _digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def finished(path: Path) -> Result | None:
    """Loads a saved episode, or returns None if it has yet to be run. One that could not be scored is run again."""
    if not path.exists():
        return None
    try:
        result = load_result(path)
    except DataError as error:
        raise DataError(f"{error}. Remove the file to play that episode again") from None
    return None if result.outcome == "failed" else result
