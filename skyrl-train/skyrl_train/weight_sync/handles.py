"""CUDA IPC handles as JSON, by which another process on the same GPU reads a tensor where it lies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from skyrl_train.weight_sync.base import Message

_BINARY = (0, 4, 6)  # of what follows the device among the arguments of `rebuild_cuda_tensor`


def share(tensors: Sequence[Tensor]) -> Message:
    """Makes CUDA IPC handles of tensors.

    The tensors are contiguous, and must be kept until the reader has copied them.
    """
    torch.cuda.synchronize()
    handles = []
    for tensor in tensors:
        _, arguments = reduce_tensor(tensor)
        rest = [value.hex() if isinstance(value, bytes) else value for value in arguments[7:]]
        handles.append({"offset": tensor.storage_offset(), "storage": rest})
    return {"gpu": str(torch.cuda.get_device_properties(tensors[0].device).uuid), "handles": handles}


def rebuild_arguments(bucket: Message, shared: Message, device: int) -> list[tuple[Any, ...]]:
    """For each tensor, the arguments of `rebuild_cuda_tensor` in a process that knows the GPU as `device`."""
    found = []
    for dtype, shape, handle in zip(bucket["dtypes"], bucket["shapes"], shared["handles"], strict=True):
        like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        rest = [
            bytes.fromhex(value) if at in _BINARY and value is not None else value
            for at, value in enumerate(handle["storage"])
        ]
        layout = (Tensor, like.size(), like.stride(), handle["offset"], torch.storage.TypedStorage, like.dtype)
        found.append((*layout, device, *rest))
    return found


def open_shared(bucket: Message, shared: Message) -> list[Tensor]:
    return [rebuild_cuda_tensor(*each) for each in rebuild_arguments(bucket, shared, torch.cuda.current_device())]
