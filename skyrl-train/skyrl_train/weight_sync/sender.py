"""The learner's side of a sync. Every rank carries out each order, since reading a weight is a collective."""

import functools
import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path

import torch
import torch.distributed as dist

from skyrl_train import storage
from skyrl_train.compute import in_thread
from skyrl_train.error import Error
from skyrl_train.models.source import open_model
from skyrl_train.models.stored_weights import StoredWeights
from skyrl_train.weight_sync import delta, handles
from skyrl_train.weight_sync.base import Message, Source
from skyrl_train.weight_sync.check import Digests, digests_of
from skyrl_train.weight_sync.files import folder_size, write_bucket
from skyrl_train.weight_sync.group import BroadcastGroup
from skyrl_train.weight_sync.layout import Bucket, buckets, describe, size_of, stored_weights
from skyrl_train.weight_sync.nccl import NcclGroup

type Group = BroadcastGroup | NcclGroup

ANSWER_SECONDS = 0.5  # after which an order that waits for engines answers, so that the run can give one up


class Sender:
    """Carries out a weight sync's orders on one rank.

    An order's `do` names the method, and its other entries are the arguments. Only one rank `writes`.
    """

    def __init__(self, source: Source, writes: bool) -> None:
        self._source, self._writes = source, writes
        self._stream: Iterator[Bucket] = iter(())
        self._bucket: Bucket = {}
        self._sent: Bucket = {}  # on the host: what the engines have, which the next delta is from
        self._groups: dict[str, Group] = {}
        self._transfers: dict[str, Future[object]] = {}  # each group's latest

    def __call__(self, order: Message) -> Message:
        orders: dict[str, Callable[..., Message]] = {
            "write": self._write,
            "write_adapter": self._write_adapter,
            "open": self._open,
            "next": self._next,
            "listen": self._listen,
            "connect": self._connect,
            "broadcast": self._broadcast,
            "wait": self._wait,
            "leave": self._leave,
            "share": self._share,
            "digests": self._digests,
        }
        arguments = dict(order)
        if (name := arguments.pop("do", None)) not in orders:
            raise Error(f"a weight sync has no order {name!r}; the learners and the run must be of one release")
        return orders[name](**arguments)

    def _read(self, dtype: str, tied: bool, bucket_bytes: int, like_files_of: str | None = None) -> Iterator[Bucket]:
        """SGLang and vLLM know a weight only by its name and layout in the files of the model `like_files_of`."""
        weights = self._source.weights()
        named = stored_weights(weights, tied) if like_files_of is None else _files(like_files_of).as_in_files(weights)
        return buckets(named, getattr(torch, dtype), bucket_bytes)

    def _write(self, folder: str, reading: Message, as_delta: bool = False, remember: bool = False) -> Message:
        failure = None
        for index, bucket in enumerate(self._read(**reading)):
            if self._writes and failure is None:
                try:
                    self._write_bucket(Path(folder), index, bucket, as_delta, remember)
                except Error as error:  # the other ranks wait for this one to read on
                    failure = error
        _free_gpu_memory()
        if failure is not None:
            raise failure
        return {"bytes": folder_size(Path(folder))} if self._writes else {}

    def _write_bucket(self, folder: Path, index: int, bucket: Bucket, as_delta: bool, remember: bool) -> None:
        bucket = {name: tensor.to("cpu", copy=True) for name, tensor in bucket.items()}
        if as_delta:
            write_bucket(
                folder, "delta", index, {name: delta.encode(self._sent[name], bucket[name]) for name in bucket}
            )
        else:
            write_bucket(folder, "model", index, bucket)
        if remember:
            self._sent |= bucket

    def _write_adapter(self, folder: str) -> Message:
        with storage.reporting(Path(folder)):
            Path(folder).mkdir(parents=True, exist_ok=True)
            self._source.export_adapter(Path(folder))
        return {"bytes": folder_size(Path(folder))} if self._writes else {}

    def _open(self, reading: Message) -> Message:
        self._stream = self._read(**reading)
        return {}

    def _next(self) -> Message:
        """Describes the next bucket, which has no names once all are sent."""
        self._bucket = {}  # before the next is gathered
        self._bucket = next(self._stream, {})
        if not self._bucket:
            _free_gpu_memory()
        return {"bucket": describe(self._bucket), "bytes": size_of(self._bucket)}

    def _listen(self, peer: str, size: int, backend: str, timeout: float) -> Message:
        if not self._writes:
            return {}
        bare = backend == "bare_nccl"
        group = NcclGroup(size, timeout) if bare else BroadcastGroup.listening(peer, size, backend, timeout)
        self._groups[group.card["name"]] = group
        return group.card

    def _connect(self, groups: list[str]) -> Message:
        return self._in_each(groups, lambda group: group.connect())

    def _broadcast(self, groups: list[str]) -> Message:
        sends = self._writes and groups
        tensors = [tensor.to(self._groups[groups[0]].device) for tensor in self._bucket.values()] if sends else []
        return self._in_each(groups, lambda group: group.wait(group.start(tensors)))

    def _wait(self, groups: list[str]) -> Message:
        """Says in which groups the transfer has `failed` and why, and in which it is `pending`."""
        transfers = {name: self._transfers[name] for name in groups if self._writes}
        done = wait(transfers.values(), ANSWER_SECONDS).done
        errors = {name: error for name, each in transfers.items() if each in done and (error := each.exception())}
        failed = {name: str(error).partition("\n")[0] for name, error in errors.items()}
        return {"failed": failed, "pending": [name for name, each in transfers.items() if each not in done]}

    def _leave(self, groups: list[str]) -> Message:
        for name in self._groups.keys() & groups:
            self._transfers.pop(name, None)
            in_thread(self._groups.pop(name).close)  # gloo waits for a transfer that is stuck
        return {}

    def _share(self, folder: str, ranks: int) -> Message:
        """Shares the current bucket by CUDA IPC.

        Each of the first ranks leaves the handles of its copy in a file, since only one rank answers.
        """
        if (rank := dist.get_rank() if dist.is_initialized() else 0) < ranks:
            self._bucket = {name: tensor.cuda() for name, tensor in self._bucket.items()}
            with storage.reporting(Path(folder)):
                Path(folder).mkdir(parents=True, exist_ok=True)
                Path(folder, f"{rank}.json").write_text(json.dumps(handles.share([*self._bucket.values()])))
        return {}

    def _digests(self, reading: Message) -> Message:
        digests: Digests = {}
        for bucket in self._read(**reading):
            digests |= digests_of(bucket.items(), getattr(torch, reading["dtype"])) if self._writes else {}
        _free_gpu_memory()
        return {"digests": digests}

    def _in_each(self, groups: list[str], step: Callable[[Group], object]) -> Message:
        """Starts a step in all groups at once, so that a lost engine holds up no other and cannot end the learner."""
        for name in groups if self._writes else ():
            self._transfers[name] = _beside(self._groups[name], step)
        return self._wait(groups)


def _beside(group: Group, step: Callable[[Group], object]) -> Future[object]:
    """Runs a step on a thread of its own, and on a GPU on a stream of its own, behind the work that is queued there."""
    if group.device.type != "cuda":
        return in_thread(step, group)
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())

    def on_stream() -> None:
        torch.cuda.set_device(stream.device)
        with torch.cuda.stream(stream):
            step(group)

    return in_thread(on_stream)


@functools.lru_cache(maxsize=1)
def _files(path: str) -> StoredWeights:
    source = open_model(path)
    return StoredWeights(source.weights_path, source.config)


def _free_gpu_memory() -> None:
    """Frees torch's cached GPU memory, since an engine on the same GPU is about to wake."""
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
