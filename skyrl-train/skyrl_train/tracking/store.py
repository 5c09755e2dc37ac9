"""`episodes/`: every episode of a run, in Parquet files that each hold some steps in a row.

Every change replaces or removes one whole file, and a step is in one file only. So whenever the process dies, and
whenever another one reads, the folder holds each of its steps whole and once.
"""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from skyrl_train import storage
from skyrl_train.error import CheckpointError
from skyrl_train.tracking.episodes import SCHEMA, Episode, table_of

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
EPISODES_FOLDER = "episodes"
# The newest file is written again with each step until it has this much, since a file a step is too slow to search.
# They also bound a row group, which is the least that a reader must take in.
FILE_EPISODES, FILE_BYTES = 1024, 4 * 2**20
CHUNK_EPISODES = 64  # that are turned into a table at a time

_NAME = re.compile(r"from_step_(\d+)\.parquet")


def episode_files(run_folder: Path) -> dict[int, Path]:
    """The files in order, by the step from which on each holds episodes."""
    folder = run_folder / EPISODES_FOLDER
    paths = folder.iterdir() if folder.is_dir() else ()
    return dict(sorted((int(found[1]), path) for path in paths if (found := _NAME.fullmatch(path.name))))


def open_episodes(path: Path) -> pq.ParquetFile | None:
    """Opens a file, or gives None if it is damaged or gone. A later format is refused."""
    try:
        file = pq.ParquetFile(path)
    except (OSError, pa.ArrowException):
        return None
    version = (file.metadata.metadata or {}).get(b"format_version", b"none").decode(errors="replace")
    if version != str(FORMAT_VERSION):
        raise CheckpointError(
            f"{path} has format version {version}, and this skyrl-train reads {FORMAT_VERSION}; upgrade it"
        )
    return file


class EpisodeStore:
    """Writes a run's episodes, and keeps them within `max_bytes`."""

    def __init__(self, run_folder: Path, max_bytes: float, step: int) -> None:
        """Goes on after `step`, and forgets later ones, which a resumed run is about to repeat."""
        self._folder, self._max_bytes = run_folder / EPISODES_FOLDER, max_bytes
        self._sizes = {path: path.stat().st_size for path in episode_files(run_folder).values()}  # oldest first
        self._ranks: dict[Path, float] = {}  # the lowest among each file's steps, once thinning has asked
        self._newest: tuple[Path, pa.Table] | None = None  # while steps may be added to it
        self._warned = False
        for leftover in self._folder.glob(".from_step_*.partial"):
            leftover.unlink()
        for first, path in reversed(episode_files(run_folder).items()):
            table = _read(path)
            kept = table.filter(pc.field("step") <= step)
            if first > step or len(kept) < len(table):
                self._write(path, kept)
            if first <= step:
                self._newest = (path, kept) if len(kept) else None
                break

    def add(self, step: int, episodes: Iterable[Episode]) -> None:
        if not self._max_bytes:
            return
        path, held, number = self._folder / f"from_step_{step:08d}.parquet", SCHEMA.empty_table(), 0
        if self._newest is not None:
            last = self._newest[1]
            if last["step"][-1].as_py() == step:  # its evaluation, after a resume
                (path, held), number = self._newest, last["episode"][-1].as_py() + 1
            elif len(last) < FILE_EPISODES and last.nbytes < min(FILE_BYTES, self._max_bytes / 4):
                path, held = self._newest
        rows = ({**episode, "step": step, "episode": at} for at, episode in enumerate(episodes, number))
        try:
            added = [*map(table_of, itertools.batched(rows, CHUNK_EPISODES))]
        except (pa.ArrowException, OverflowError, ValueError) as error:  # a user's generator must not stop its run
            logger.warning("the episodes of step %d cannot be kept: %s", step, error)
            return
        if not added:
            return
        self._write(path, table := pa.concat_tables([held.combine_chunks(), *added]))
        self._newest = path, table
        while sum(self._sizes.values()) > self._max_bytes and len(self._sizes) > 1:
            self._thin()

    def _thin(self) -> None:
        """Drops the steps of the lowest rank from the oldest file that has any.

        The newest files stay as they are, up to half of the room. Old steps so come to be evenly spaced.
        """
        if not self._warned:
            logger.info("%s has reached trainer.max_episodes_gb, so old steps are thinned from now on", self._folder)
        self._warned = True
        old = [*self._sizes]
        recent = self._sizes[old.pop()]
        while len(old) > 1 and (recent := recent + self._sizes[old[-1]]) <= self._max_bytes / 2:
            old.pop()
        for path in set(old) - self._ranks.keys():
            self._ranks[path] = min(map(_rank, _read(path, ["step"])["step"].unique().to_pylist()), default=0)
        path = min(old, key=self._ranks.__getitem__)
        table = _read(path)
        kept = [step for step in table["step"].unique().to_pylist() if _rank(step) > self._ranks[path]]
        self._write(path, table.filter(pc.is_in(table["step"], pa.array(kept, pa.int64()))))

    def _write(self, path: Path, table: pa.Table) -> None:
        self._ranks.pop(path, None)
        with storage.reporting(path):
            if not len(table):
                path.unlink(missing_ok=True)
                del self._sizes[path]
                return
            self._folder.mkdir(exist_ok=True)
        data, options = pa.BufferOutputStream(), {"store_schema": False, "write_statistics": ["step"]}
        with pq.ParquetWriter(data, SCHEMA, compression="zstd", **options) as writer:
            writer.write_table(table, row_group_size=max(1, len(table) * 2 * FILE_BYTES // max(table.nbytes, 1)))
            writer.add_key_value_metadata({"format_version": str(FORMAT_VERSION)})
        storage.write_file(path, content := data.getvalue().to_pybytes())
        self._sizes[path] = len(content)


def _read(path: Path, columns: Sequence[str] = SCHEMA.names) -> pa.Table:
    """A file's episodes. One that is damaged has none."""
    schema = pa.schema(map(SCHEMA.field, columns))
    try:
        if file := open_episodes(path):
            return file.read(columns, use_threads=False).cast(schema)
    except (OSError, pa.ArrowException):
        pass
    logger.warning("%s is damaged, so its episodes are lost", path)
    return schema.empty_table()


def _rank(step: int) -> float:
    """How long thinning spares a step: odd ones go first, then every other even one, and so on. Step 0 goes last."""
    return (step & -step) or math.inf
