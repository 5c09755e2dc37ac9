"""A broadcast to vLLM, whose workers join an NCCL communicator by its id, and not through torch.distributed.

It calls the NCCL that torch has loaded, through the C interface in nccl.h. `torch.cuda.nccl` offers the same, but its
`init_rank` raises `SystemError` on Python 3.12 (PyTorch issue 38019).
"""

import base64
import ctypes
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from skyrl_train.weight_sync.base import Message
from skyrl_train.weight_sync.group import JOIN_SECONDS

LIBRARY = "libnccl.so.2"
POLL_SECONDS = 0.001
_UINT8, _FLOAT32, _SUM = 1, 7, 0  # ncclDataType_t and ncclRedOp_t


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


_POINTER, _INT, _SIZE = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
_ARGUMENTS: dict[str, list[type]] = {
    "ncclGetUniqueId": [_POINTER],
    "ncclCommInitRank": [_POINTER, _INT, _UniqueId, _INT],
    "ncclAllReduce": [_POINTER, _POINTER, _SIZE, _INT, _INT, _POINTER, _POINTER],
    "ncclBroadcast": [_POINTER, _POINTER, _SIZE, _INT, _INT, _POINTER, _POINTER],
    "ncclCommAbort": [_POINTER],
}


class NcclGroup:
    """An NCCL communicator with a vLLM engine, as rank 0 of `size`.

    As torch's groups do, it raises `RuntimeError` when a call fails or takes too long.
    """

    device = torch.device("cuda")

    def __init__(self, size: int, timeout: float) -> None:
        self._library, self._timeout = ctypes.CDLL(LIBRARY), timeout
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._id, self._communicator = _UniqueId(), _POINTER()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))
        self.card: Message = {"name": uuid.uuid4().hex, "size": size, "id": base64.b64encode(bytes(self._id)).decode()}

    def connect(self) -> None:
        """Joins the communicator.

        NCCL waits for the others without end, so it does that on a thread that can be left behind.
        """
        gpu, joined = torch.cuda.current_device(), Future[ctypes.c_void_p]()

        def join() -> None:
            try:
                torch.cuda.set_device(gpu)
                self._call("ncclCommInitRank", ctypes.byref(communicator := _POINTER()), self.card["size"], self._id, 0)
                joined.set_result(communicator)
            except RuntimeError as error:
                joined.set_exception(error)

        threading.Thread(target=join, daemon=True).start()
        try:
            self._communicator = joined.result(seconds := min(self._timeout, JOIN_SECONDS))
        except TimeoutError:
            raise RuntimeError(f"the engine did not join NCCL within {seconds:g} s") from None
        greeting = torch.zeros(1, device=self.device)  # vLLM starts with a sum of one number
        self._enqueue("ncclAllReduce", greeting, 1, _FLOAT32, _SUM)
        self.wait([])

    def start(self, tensors: Sequence[Tensor]) -> list[object]:
        for tensor in tensors:
            self._enqueue("ncclBroadcast", tensor, tensor.nbytes, _UINT8, 0)
        return []

    def wait(self, started: list[object]) -> None:
        deadline = time.monotonic() + self._timeout
        while not torch.cuda.current_stream().query():
            if time.monotonic() > deadline:
                self.close()  # which frees the GPU for the learner's own work
                raise RuntimeError(f"the engine did not take the weights within {self._timeout:g} s")
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        if communicator := self._communicator:
            self._communicator = _POINTER()
            self._call("ncclCommAbort", communicator)

    def _enqueue(self, name: str, tensor: Tensor, *arguments: int) -> None:
        """Queues a collective on the tensor, in place, and behind the work that makes the tensor."""
        stream = torch.cuda.current_stream().cuda_stream
        self._call(name, tensor.data_ptr(), tensor.data_ptr(), *arguments, self._communicator, stream)

    def _call(self, name: str, *arguments: object) -> None:
        function = self._library[name]
        function.argtypes = _ARGUMENTS[name]
        if status := function(*arguments):
            raise RuntimeError(f"{name}: {self._library.ncclGetErrorString(status).decode()}")
