"""Keeping a model's good episodes as data for `sft`."""

import datetime
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from skyrl_gym.rollout import derive_seed
from skyrl_train import storage
from skyrl_train.checkpoints.folders import ELSEWHERE
from skyrl_train.checkpoints.versioned import parse_versioned
from skyrl_train.config import SkyRLConfig
from skyrl_train.dataset.prompts import short_name
from skyrl_train.error import CheckpointError, TrainingError
from skyrl_train.generators.base import BatchMetadata
from skyrl_train.rollout.episodes import episodes_of
from skyrl_train.rollout.groups import Group, GroupSource, describe_failures, first_reply, is_cut_off
from skyrl_train.rollout.metrics import pick_samples, rollout_metrics
from skyrl_train.tracking.record import Entry
from skyrl_train.tracking.tracker import Tracker

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
DATA_FILE, PROGRESS_FILE = "data.jsonl", "progress.json"


class Progress(BaseModel):
    """How far `synthesize` has come, so that it can resume.

    It is written after each batch's lines are on disk. Bytes past `size` are of a batch that did not finish.
    """

    format_version: int = FORMAT_VERSION
    fingerprint: str  # of the rows
    step: int = 0
    rows: int = 0  # that are done with
    size: int = 0
    date: datetime.date | None = None  # that the chat template is told
    code: dict[str, str] = {}  # digests of the user's code, by file

    @classmethod
    def read(cls, folder: Path, fingerprint: str) -> "Progress":
        data, path = folder / DATA_FILE, folder / PROGRESS_FILE
        if not path.exists():
            if data.exists():
                raise CheckpointError(f"{data} would be overwritten; {ELSEWHERE}")
            return cls(fingerprint=fingerprint)
        progress = parse_versioned(cls, path.read_bytes(), str(path), ELSEWHERE.capitalize())
        if progress.fingerprint != fingerprint:
            raise CheckpointError(f"{folder} was made from other rows; {ELSEWHERE}")
        if progress.size > (data.stat().st_size if data.exists() else 0):
            raise CheckpointError(f"{data} is shorter than it was written; {ELSEWHERE}")
        return progress


@dataclass(frozen=True)
class Synthesizer:
    config: SkyRLConfig
    source: GroupSource
    folder: Path

    async def run(self, progress: Progress, tracker: Tracker) -> None:
        rows, size = len(self.source.prompts), self.config.trainer.train_batch_size
        starts = range(progress.rows, rows, size)
        last_step, seed = progress.step + len(starts), derive_seed(self.config.trainer.seed, "synthesize")
        storage.write_file(self.folder / PROGRESS_FILE, progress.model_dump_json())
        tracker.log(progress.step, last_step, Entry())
        tracker.doing("sampling")
        for step, start in enumerate(starts, progress.step + 1):
            indices = range(rows)[start : start + size]
            groups, metrics = await self.source.roll_out(indices, seed, BatchMetadata(step, "train"))
            _watch_failures(groups, step)
            records = [record for group in groups for record in self._records(group)]
            written = self._append(records, progress.size)
            metrics |= rollout_metrics(groups, self.source.prompts.envs) | {"synthesize/kept": len(records)}
            episodes = episodes_of(groups, "train", self.source.chat)
            tracker.log(step, last_step, Entry(metrics, pick_samples(groups, "train"), [episodes]))
            tracker.wait_for_episodes()
            progress = progress.model_copy(update={"step": step, "rows": indices.stop, "size": written})
            storage.write_file(self.folder / PROGRESS_FILE, progress.model_dump_json())

    def _records(self, group: Group) -> list[dict[str, Any]]:
        """A group's good episodes as rows for `sft`: the best first, and no conversation twice."""
        data, records = self.config.data, dict[str, dict[str, Any]]()
        for episode in sorted(group.scored, key=lambda episode: -(episode.reward or 0)):
            good = episode.success if data.min_reward is None else (episode.reward or 0) >= data.min_reward
            cut = (
                episode.ended_by == "max_sequence_length"
                or self.config.generator.apply_overlong_filtering
                and is_cut_off(episode)
            )
            first = first_reply(episode)
            if good and not cut and first < len(episode.messages):
                record: dict[str, Any] = {"prompt": episode.messages[:first], "completion": episode.messages[first:]}
                record |= {"tools": episode.tools} if episode.tools else {}
                about = {"reward": episode.reward, "environment": short_name(group.env_class)}
                records.setdefault(json.dumps(record, default=str), record | about)
        return list(records.values())[: data.max_per_prompt]

    def _append(self, records: list[dict[str, Any]], size: int) -> int:
        path = self.folder / DATA_FILE
        with storage.reporting(path), path.open("ab") as file:
            file.truncate(size)
            size += file.write("".join(json.dumps(record, default=str) + "\n" for record in records).encode())
            file.flush()
            os.fsync(file.fileno())
        return size


def _watch_failures(groups: list[Group], step: int) -> None:
    """Warns of failed episodes, and stops the run on an outage.

    An outage stops the run before its rows count as done. One bad row must not, or no rerun could pass it.
    """
    failures = [trajectory.failure for group in groups for trajectory in group.trajectories]
    if all(failure and (step == 1 or len(groups) > 1 or failure.kind == "sampler") for failure in failures):
        raise TrainingError(f"nothing could be scored at step {step}: {describe_failures(groups)}")
    if any(failures):
        logger.warning("step %d: %s", step, describe_failures(groups))
