"""Lossless differences between two versions of a weight.

A small step leaves most bfloat16 numbers as they were, and moves the others to a neighbour. So a delta has one bit
for each number, and for each that changed the difference of its bits as an integer, all compressed by zstd. In
front is the CRC-32 of the new weight, which shows a damaged delta and one applied to the wrong version.
"""

import zlib

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray
from torch import Tensor

from skyrl_train.error import CheckpointError

_INTEGERS = {2: torch.int16, 4: torch.int32}


def encode(old: Tensor, new: Tensor) -> Tensor:
    steps = _bits(new) - _bits(old)  # wraps around
    changed = steps != 0
    steps = steps[changed]
    zigzag = (steps << 1) ^ (steps >> (8 * steps.itemsize - 1))  # small steps of either sign have zero high bytes
    planes = zigzag.view(np.uint8).reshape(-1, steps.itemsize).T
    packed = zstandard.compress(np.packbits(changed).tobytes() + planes.tobytes(), 1)
    return torch.frombuffer(bytearray(_checksum(new) + packed), dtype=torch.uint8)


def apply(old: Tensor, delta: Tensor, name: str) -> Tensor:
    new, given = old.clone(), delta.view(torch.uint8).numpy().tobytes()
    bits, mask_bytes = _bits(new), -(-old.numel() // 8)
    try:
        if not 0 <= zstandard.frame_content_size(given[4:]) <= mask_bytes + old.nbytes:
            raise ValueError("it has the wrong size")
        plain = np.frombuffer(zstandard.decompress(given[4:]), np.uint8)
        changed = np.unpackbits(plain[:mask_bytes], count=old.numel()).view(bool)
        zigzag = plain[mask_bytes:].reshape(bits.itemsize, -1).T.copy().view(f"u{bits.itemsize}")[:, 0]
        bits[changed] += ((zigzag >> 1) ^ -(zigzag & 1)).view(bits.dtype)
    except (ValueError, zstandard.ZstdError) as error:
        raise CheckpointError(f"the delta of {name} cannot be read: {error}") from error
    if _checksum(new) != given[:4]:
        raise CheckpointError(f"the delta of {name} is from other weights than the engine has")
    return new


def _bits(tensor: Tensor) -> NDArray[np.signedinteger]:
    return tensor.view(_INTEGERS[tensor.itemsize]).flatten().numpy()


def _checksum(tensor: Tensor) -> bytes:
    return zlib.crc32(_bits(tensor).data).to_bytes(4)
