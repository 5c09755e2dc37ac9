"""Keeps a very long sequence from filling memory with the holes that it leaves in glibc's heap."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Iterator
from typing import Any

import psutil

from skyrl_train.models.anatomy import blocks
from skyrl_train.models.calls import replaced_forward

GROWTH = 1.2  # of resident memory. Giving pages back at every block would pay a fault for each page of each tensor.


@contextlib.contextmanager
def holes_given_back(model: Any) -> Iterator[None]:
    """Within it, the heap's free pages go back to the system before a block runs, if memory has grown by `GROWTH`.

    Autograd's small records settle between a block's freed tensors, so the next block's do not fit there, and the heap
    grows by gigabytes.
    """
    process = psutil.Process()
    most = GROWTH * process.memory_info().rss

    def trimming(forward: Any, *args: Any, **keywords: Any) -> Any:
        if process.memory_info().rss > most:
            ctypes.CDLL(None).malloc_trim(0)
        return forward(*args, **keywords)

    with contextlib.ExitStack() as replaced:
        for block in blocks(model).values() if platform.libc_ver()[0] == "glibc" else ():
            replaced.enter_context(replaced_forward(block, functools.partial(trimming, block.forward)))
        yield
