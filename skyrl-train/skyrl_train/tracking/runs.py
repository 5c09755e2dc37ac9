"""A run's folder as the page reads it: one of ours, of any age, or one of `skyrl-agent run`."""

import bisect
import collections
import itertools
import json
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from skyrl_gym.rollout import Context, Failure, Sample, Trajectory, Turn
from skyrl_train.config.trees import flatten
from skyrl_train.error import CheckpointError
from skyrl_train.tracking.episodes import SCHEMA, TOKEN_COLUMNS, Episode, episode_of, messages_of, table_of, text_of
from skyrl_train.tracking.record import Line, Record
from skyrl_train.tracking.store import episode_files, open_episodes

READERS = 4  # threads; Arrow reads and searches without the interpreter's lock
AGENT_VERSION = 1
_AGENT_OUTCOMES = {"solved": "solved", "wrong": "wrong_answers", "cut": "cut", "failed": "errors"}

type Mask = Callable[[pa.Table], Any]  # gives a boolean for each row


class Run:
    """A step that `episodes/` lacks, being thinned or older than that folder, has those of `samples.jsonl`."""

    def __init__(self, record: Record) -> None:
        self.record, self.folder = record, record.folder
        self.damaged: set[str] = set()  # the files that could not be read

    def refresh(self) -> None:
        self.record.refresh()

    def config(self) -> str:
        file = self.folder / "config.toml"
        return file.read_text("utf-8", "replace") if file.is_file() else ""

    def settings(self) -> dict[str, Any]:
        """By dotted key. Those of an agent's training include its task's."""
        try:
            settings = tomllib.loads(self.config())
        except tomllib.TOMLDecodeError:
            settings = {}
        task = _read_json(self.folder / "task.json")
        return flatten(settings | ({"task": task} if task else {}))

    def select(self, steps: Collection[int] | None, reads: Sequence[str], mask: Mask, gives: Sequence[str]) -> pa.Table:
        """The columns `gives` of the episodes that `mask` picks. It sees the columns `reads`, of a few steps at once.

        `steps` says where to look, and None is everywhere. The mask may still be shown others.
        """
        files = episode_files(self.folder)
        if steps is not None:
            firsts = [*files]
            places = {bisect.bisect_right(firsts, step) - 1 for step in steps} - {-1}
            files = {firsts[at]: files[firsts[at]] for at in sorted(places)}
        stored: set[int] = set()
        parts = [SCHEMA.empty_table().select(gives)]
        with ThreadPoolExecutor(READERS) as pool:
            each = pool.map if len(files) > 1 else map
            for held, found in each(lambda path: self._select_in(path, reads, mask, gives), files.values()):
                stored |= held
                parts += found
        refs = [ref for ref in self.record.samples if ref.step not in stored and (steps is None or ref.step in steps)]
        by_step = (list(same) for _, same in itertools.groupby(refs, lambda ref: ref.step))
        for some in itertools.batched(by_step, 256):
            table = pa.Table.from_pylist(from_samples(self.record.read_samples(itertools.chain(*some))), SCHEMA)
            parts.append(table.filter(mask(table)).select(gives))
        return pa.concat_tables(parts)

    def _select_in(
        self, path: Path, reads: Sequence[str], mask: Mask, gives: Sequence[str]
    ) -> tuple[set[int], list[pa.Table]]:
        """The steps that a file holds, and what the mask picks there."""
        steps, found, schema = set[int](), [], pa.schema(map(SCHEMA.field, gives))
        try:
            if (file := open_episodes(path)) is None:
                raise OSError
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, [*{"step", *reads}], use_threads=False)
                steps.update(table["step"].unique().to_pylist())
                if pc.any(picked := mask(table)).as_py():
                    if not set(gives) <= set(table.column_names):
                        table = file.read_row_group(group, gives, use_threads=False)
                    found.append(table.select(gives).filter(picked).cast(schema))
        except (OSError, pa.ArrowException):
            if path.exists():  # or else the run has just thinned it
                self.damaged.add(path.name)
            return set(), []
        return steps, found


class AgentRun(Run):
    """An evaluation by skyrl-agent, which writes a JSON file for each episode. It shows as one step, 0."""

    def __init__(self, folder: Path) -> None:
        super().__init__(Record(folder))
        self._read: dict[Path, tuple[int, Episode | None]] = {}  # when each was written, and all but its tokens
        self._paths: list[Path] = []  # of the table's rows
        self._table = SCHEMA.empty_table()
        self._env = text_of(self.settings().get("task.name", "agent")).rpartition(":")[2]
        if (version := self.settings().get("version")) != AGENT_VERSION:
            raise CheckpointError(
                f"{folder / 'run.json'} has version {version}, and this skyrl-train reads {AGENT_VERSION}; upgrade it"
            )

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / "run.json").is_file() and (folder / "episodes").is_dir()

    def config(self) -> str:
        return json.dumps(_read_json(self.folder / "run.json"), indent=2)

    def settings(self) -> dict[str, Any]:
        return flatten(_read_json(self.folder / "run.json"))

    def refresh(self) -> None:
        written = {path: path.stat().st_mtime_ns for path in sorted(self.folder.glob("episodes/[0-9]*-*.json"))}
        if written == {path: time for path, (time, _) in self._read.items()}:
            return
        known, self._read = self._read, {}
        for path, time in written.items():
            if path in known and known[path][0] == time:
                self._read[path] = known[path]
            else:
                self._read[path] = time, (episode := self._episode(path)) and episode | dict.fromkeys(TOKEN_COLUMNS)
        episodes = {path: episode for path, (_, episode) in self._read.items() if episode}
        rows = [episode | {"episode": at} for at, episode in enumerate(episodes.values())]
        self._paths, self._table, self.record = [*episodes], pa.Table.from_pylist(rows, SCHEMA), Record(self.folder)
        self.record.take(self._metrics(rows))

    def select(self, steps: Collection[int] | None, reads: Sequence[str], mask: Mask, gives: Sequence[str]) -> pa.Table:
        found = self._table.filter(mask(self._table))
        if set(gives) & set(TOKEN_COLUMNS):
            rows = [(self._episode(self._paths[at]) or {}) | {"episode": at} for at in found["episode"].to_pylist()]
            found = table_of(rows)
        return found.select(gives)

    def _episode(self, path: Path) -> Episode | None:
        try:
            stored, row = _read_json(path), int(path.name.partition("-")[0])
            trajectory = _trajectory(stored["trajectory"])
            return episode_of(trajectory) | {
                **{"step": 0, "phase": "eval", "group": row, "prompt_id": f"{row:x}", "origin": f"row {row}"},
                **{"env": self._env, "reward": stored["reward"], "outcome": _AGENT_OUTCOMES[stored["outcome"]]},
                "prompt_messages": _before_reply(trajectory.messages),
                "counts": {key: trajectory.metrics.get(key, 0) for key in ("turns", "tool_calls", "tool_errors")},
            }
        except (KeyError, TypeError, ValueError):
            self.damaged.add(path.name)
            return None

    def _metrics(self, episodes: Sequence[Episode]) -> Line:
        rewards = [episode["reward"] for episode in episodes if episode["reward"] is not None]
        counts = collections.Counter(episode["outcome"] for episode in episodes)
        for episode in episodes:
            counts.update(episode["counts"])
        mean = fmean(rewards) if rewards else None
        table = {**counts, "count": len(episodes), "scored": len(rewards), "avg_reward": mean}
        line = {"step": 0, "eval/all/avg_score": mean, "eval/all/failed": len(episodes) - len(rewards)}
        return line | {f"episodes/{self._env}/{key}": value for key, value in table.items()}


def from_samples(samples: Sequence[Line]) -> list[Episode]:
    """Lines of `samples.jsonl` as episodes. They have no tokens, and each is a group of its own."""
    episodes, numbers = [], collections.defaultdict[int, Iterator[int]](itertools.count)
    for sample in samples:
        messages, number = messages_of(sample.get("messages", ())), next(numbers[sample["step"]])
        episodes.append(
            {key: sample.get(key) for key in ("step", "phase", "env", "reward", "outcome")}
            | {"episode": number, "group": number, "failure": sample.get("failure") and text_of(sample["failure"])}
            | {"reward_parts": [*sample.get("reward_parts", {}).items()]}
            | {"messages": messages, "prompt_messages": _before_reply(messages)}
        )
    return episodes


def _before_reply(messages: Sequence[Mapping[str, Any]]) -> int:
    return [*(message["role"] for message in messages), "assistant"].index("assistant")


def _trajectory(stored: dict[str, Any]) -> Trajectory:
    turns = [Turn(Context(**turn["context"]), Sample(**turn["reply"]), turn["reward"]) for turn in stored["turns"]]
    failure = stored["failure"] and Failure(**stored["failure"])
    trajectory = Trajectory(turns, stored["messages"], stored["ended_by"], failure, metrics=stored["metrics"])
    trajectory.reward_parts = stored.get("reward_parts", {})
    return trajectory


def _read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}
