"""Writes and reads a rank's shards of some tensors, through `torch.distributed.checkpoint`'s safetensors storage.

Each rank calls the library alone, as its collectives exchange pickles. The files say where each shard lies in its
tensor, so a reader may hold any other shards than the writers did.
"""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from skyrl_train.checkpoints.versioned import MOVE_AWAY
from skyrl_train.error import CheckpointError

# safetensors holds a file twice over while it makes it, so a rank's share goes in several.
FILES, LEAST_FILE_BYTES, MOST_FILE_BYTES = 16, 2**22, 2**28

warnings.filterwarnings("ignore", "torch.distributed is disabled.* in a single process")


class Shard(NamedTuple):
    """A box of a larger tensor."""

    offsets: tuple[int, ...]  # of its first element
    values: Tensor  # with as many dimensions as the whole

    def rows(self, start: int, stop: int) -> "Shard":
        return Shard((self.offsets[0] + start, *self.offsets[1:]), self.values[start:stop])


type Shards = Mapping[str, Sequence[Shard]]  # by the tensor's name
type File = dict[str, Shard]


def into_files(shards: Shards) -> list[File]:
    """Divides a rank's shards into files of bounded size. A file can hold only one shard of a tensor."""
    total = sum(shard.values.nbytes for own in shards.values() for shard in own)
    limit = min(max(total // FILES, LEAST_FILE_BYTES), MOST_FILE_BYTES)
    files, sizes = list[File](), list[int]()
    for name, own in shards.items():
        at = 0
        for shard in (piece for each in own for piece in _pieces(each, limit)):
            while at < len(files) and sizes[at] + shard.values.nbytes > limit:
                at += 1
            if at == len(files):
                files.append({})
                sizes.append(0)
            files[at][name] = shard
            sizes[at] += shard.values.nbytes
            at += 1
    return files


def _pieces(shard: Shard, limit: int) -> Iterator[Shard]:
    if shard.values.nbytes > limit:
        rows = max(1, limit // shard.values[0].nbytes)
        yield from (shard.rows(start, start + rows) for start in range(0, len(shard.values), rows))
    elif shard.values.numel():
        yield shard


def on_host(file: File) -> File:
    """A copy in host memory, which training does not change."""
    options: dict[str, Any] = {"memory_format": torch.contiguous_format, "copy": True}
    return {name: Shard(offsets, values.to("cpu", **options)) for name, (offsets, values) in file.items()}


def write_files(folder: Path, rank: int, files: list[File]) -> None:
    """Writes and syncs a rank's files. It empties the list as it goes, which frees a copy's memory."""
    count = len(files)
    for number in range(1, count + 1):
        writer, planner = _Writer(folder, rank, number, count), _SavePlanner()
        dcp.save(files.pop(0), storage_writer=writer, planner=planner, no_dist=True, use_collectives=False)


class _Writer(dcp.HuggingFaceStorageWriter):
    def __init__(self, folder: Path, rank: int, number: int, count: int) -> None:
        super().__init__(str(folder), save_distributed=True)
        self.per_thread_copy_ahead = 0  # or it would open a stream on the first GPU, even for tensors on the host
        self._place = rank + 1, number, count

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        """Names the file `shard-RANK-model-NUMBER-of-COUNT.safetensors`."""
        (rank, number, count), [plan] = self._place, plans
        numbers = {"": count} | {item.index.fqn: number for item in plan.items}  # the highest stands for the count
        return [dataclasses.replace(plan, storage_data={"shard_index": rank, "fqn_to_index_mapping": numbers})]


class _SavePlanner(dcp.DefaultSavePlanner):
    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        self._file: File = state_dict

    def create_local_plan(self) -> dcp.SavePlan:
        def item(name: str, shard: Shard) -> dcp.WriteItem:
            chunk = _chunk(shard)
            reach = torch.Size(map(sum, zip(chunk.offsets, chunk.sizes, strict=True)))  # the whole's size is not stored
            data = TensorWriteData(chunk, TensorProperties(shard.values.dtype), reach)
            return dcp.WriteItem(MetadataIndex(name, shard.offsets), WriteItemType.SHARD, tensor_data=data)

        return dcp.SavePlan([item(*each) for each in self._file.items()])

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._file[write_item.index.fqn].values


class StoredShards(dcp.HuggingFaceStorageReader):
    """The shards in a folder's safetensors files. A file that does not say where its tensors lie holds them whole."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self._folder = folder
        try:
            self._metadata = super().read_metadata()
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            for path in sorted(folder.glob("*.safetensors")):  # the library does not say which
                open_file(path)
            raise CheckpointError(f"cannot read {folder}: {error}. {MOVE_AWAY}") from error

    def read_metadata(self) -> dcp.Metadata:
        return self._metadata

    def check_whole(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raises unless the shards of each of these tensors add up to it."""
        for name, shape in shapes.items():
            stored: Any = self._metadata.state_dict_metadata.get(name)
            found = sum(math.prod(chunk.sizes) for chunk in stored.chunks) if stored else 0
            if found != math.prod(shape) or stored and tuple(stored.size) != tuple(shape):
                raise CheckpointError(
                    f"{self._folder} has {found} of the {math.prod(shape)} numbers of {name}, so a file is missing "
                    f"or does not belong there. {MOVE_AWAY}"
                )

    def read_into(self, shards: Shards) -> None:
        """Fills the shards, and reads no more of the files than that takes."""
        try:
            dcp.load({}, storage_reader=self, planner=_LoadPlanner(shards), no_dist=True)
        except dcp.CheckpointException as error:
            [(cause, _)] = error.failures.values()
            if not isinstance(cause, OSError | SafetensorError):
                raise cause from None
            raise CheckpointError(f"cannot read {self._folder}: {cause}. {MOVE_AWAY}") from cause


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Shards) -> None:
        super().__init__()
        self._shards = {name: kept for name, own in shards.items() if (kept := [s for s in own if s.values.numel()])}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        stored: Any = self.metadata.state_dict_metadata
        chunks = {name: [*map(_chunk, own)] for name, own in self._shards.items()}
        return dcp.LoadPlan(
            [item for name in chunks for item in create_read_items_for_chunk_list(name, stored[name], chunks[name])]
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self._shards[index.fqn][index.index].values


def _chunk(shard: Shard) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(shard.offsets), shard.values.shape)


def open_file(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path}: {error}. {MOVE_AWAY}") from error
