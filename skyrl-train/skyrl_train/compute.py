"""Where tensor work runs: one thread, on memory that is reused."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

# Each thread that calls torch gets its own OpenMP team, and with more threads than cores every team sleeps between
# operations instead of spinning. So the engine and the learner share one, and the event loop stays free for episodes.
_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="skyrl-train compute")
_jobs = 0  # that it was given
_PAUSE_SECONDS = 0.01
_OMP_PAUSE_SOFT = 1  # from omp.h

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


async def compute[**Arguments, Result](
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Runs a blocking function on the compute thread."""
    global _jobs
    _jobs += 1
    _end_own_team()
    return await asyncio.wrap_future(_THREAD.submit(function, *args, **kwargs))


def _end_own_team() -> None:
    """Ends the OpenMP team that the caller has from its own use of torch, such as loading the model."""
    if "torch" in sys.modules and (pause := _openmp_pause()):
        pause(_OMP_PAUSE_SOFT)


@functools.cache
def _openmp_pause() -> Callable[[int], int] | None:
    """GNU's OpenMP, which torch has on Linux, ends only the calling thread's team."""
    import torch

    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None) if sys.platform == "linux" else None


def in_thread[**Arguments, Result](
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Future[Result]:
    """Runs a function on a thread of its own. Unlike an executor's, one that is stuck does not hold up an exit."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return future


def finished() -> Future[None]:
    """The future of work that is done already."""
    (future := Future[None]()).set_result(None)
    return future


async def until_idle(seconds: float) -> None:
    """Waits until whoever uses the compute thread, job after job, pauses; but for at most `seconds`."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            before = None
            while before != _jobs:
                before = _jobs
                await asyncio.wrap_future(_THREAD.submit(int))  # behind the job that runs
                await asyncio.sleep(_PAUSE_SECONDS)


@contextlib.contextmanager
def older_objects_frozen() -> Iterator[None]:
    """Keeps the garbage collector off all that exists before the block, until its end.

    A large step's episodes set off several full collections, and each would walk all that torch and transformers made.
    """
    gc.collect()  # or the last step before a restart could stay in memory
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def tune_allocator() -> None:
    """Makes glibc keep freed tensors for the next ones. By default it unmaps them and pays a fault for every page.

    This holds for the rest of the process, so only commands call it. Call it before any thread starts, as one does
    when pyarrow is imported: an arena that a thread already has stays, and the compute thread may be given it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)  # the arenas of other threads unmap whatever the two settings above say
