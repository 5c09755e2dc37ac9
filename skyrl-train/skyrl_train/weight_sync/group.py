"""A broadcast from the learner's first rank to one engine, in a process group of their own.

Each engine has its own group: in a common one, an engine that died would leave all the others waiting.
"""

import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from skyrl_train.weight_sync.base import Message

JOIN_SECONDS = 120.0
_ON_ERROR, _CLEAN_UP_ONLY = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"
_ENVIRONMENT = threading.Lock()


class BroadcastGroup:
    """The process group of the learner's first rank and one engine.

    `card` tells the others how to join. Rank 0 sends.
    """

    def __init__(self, card: Message, rank: int, address: str, store: Any = None) -> None:
        self.card, self._rank, self._address, self._store = card, rank, address, store
        self.device = torch.device("cuda" if card["backend"] == "nccl" else "cpu")
        self._timeout = timedelta(seconds=card["timeout"])
        self._backend: Any = None

    @classmethod
    def listening(cls, peer: str, size: int, backend: str, timeout: float) -> "BroadcastGroup":
        """Opens a group as its rank 0. It listens only on the address by which this machine reaches `peer`."""
        family, address = address_toward(peer)
        listener = socket.create_server((address, 0), family=family)
        port, name = listener.getsockname()[1], f"skyrl-{uuid.uuid4().hex}"
        store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        card = {"host": address, "port": port, "name": name, "size": size, "backend": backend, "timeout": timeout}
        return cls(card, 0, address, store)

    def connect(self) -> None:
        """Joins the group, and blocks until all have."""
        card, name, joining = self.card, self.card["name"], min(self._timeout, timedelta(seconds=JOIN_SECONDS))
        self._store = self._store or dist.TCPStore(card["host"], card["port"], timeout=joining)
        self._store.set_timeout(joining)
        # The keys under which SGLang, through torch's own group helper, looks for its peers.
        store = dist.PrefixStore(
            f"{self.device.type}/", dist.PrefixStore(f"{name}/", dist.PrefixStore(name, self._store))
        )
        kind: Any = dist.ProcessGroupNCCL if card["backend"] == "nccl" else dist.ProcessGroupGloo
        if card["backend"] == "nccl":
            options = kind.Options()
            options._timeout = self._timeout
            with _outliving_errors():
                self._backend = kind(store, self._rank, card["size"], options)
        else:
            options = kind._Options()
            options._timeout, options._devices = joining, [kind.create_device(hostname=self._address)]
            self._backend = kind(store, self._rank, card["size"], options)

    def start(self, tensors: Sequence[Tensor]) -> list[Any]:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, self._timeout
        return [self._backend.broadcast([tensor], options) for tensor in tensors]

    def wait(self, started: list[Any]) -> None:
        for work in started:
            work.wait(self._timeout)

    def close(self) -> None:
        if self._backend is not None:
            self._backend.abort()
        self._backend = self._store = None


@contextlib.contextmanager
def _outliving_errors() -> Iterator[None]:
    """An NCCL group made in this block only aborts itself when its peer dies. By default it ends the process."""
    with _ENVIRONMENT:
        before, os.environ[_ON_ERROR] = os.environ.get(_ON_ERROR), _CLEAN_UP_ONLY
        try:
            yield
        finally:
            os.environ.pop(_ON_ERROR) if before is None else os.environ.update({_ON_ERROR: before})


def address_toward(peer: str) -> tuple[socket.AddressFamily, str]:
    """This machine's address on the way to a host. Nothing is sent."""
    family, _, _, _, address = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return family, probe.getsockname()[0]
