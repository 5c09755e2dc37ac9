"""Cutting a stream of weights into buckets, so that a sync needs little memory whatever the model's size."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from skyrl_train.weight_sync.base import Message

type Bucket = dict[str, Tensor]


def buckets(weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, limit: int) -> Iterator[Bucket]:
    """Of at most `limit` bytes, or one tensor. Vectors stay as they are: they are small, and norms run in float32."""
    bucket: Bucket = {}
    for name, weight in weights:
        tensor = weight.detach().to(dtype if weight.dim() > 1 else weight.dtype).contiguous()
        if bucket and size_of(bucket) + tensor.nbytes > limit:
            yield bucket
            bucket = {}
        bucket[name] = tensor
    if bucket:
        yield bucket


def size_of(bucket: Bucket) -> int:
    return sum(tensor.nbytes for tensor in bucket.values())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(bucket: Bucket) -> Message:
    return {
        "names": list(bucket),
        "dtypes": [dtype_name(tensor.dtype) for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }
