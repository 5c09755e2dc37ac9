"""Ranks on gloo that start once and run many cases.

    with Ranks(4) as ranks:
        first, second = ranks.run(2, function, *arguments)

A case runs on the first few ranks, in new forks and a default process group of its own.
The function must be at the top level of a module in `tests/` that is not a test file, since the ranks import it by
name. What it imports only when it runs is imported again for each case.
"""

import contextlib
import datetime
import faulthandler
import gc
import importlib
import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import threading
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

DEADLINE = 300  # seconds for a case

get_checkpoint_conversion_mapping("llama")  # it compiles a thousand patterns, which each fork would do again


class Ranks:
    def __init__(self, count, device="cpu", preload=()):
        """The ranks are forks of one process, which imports the modules in `preload` for them all."""
        self._count, self._device, self._preload, self._processes, self._pipes = count, device, preload, [], []
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__, *preload])

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.stop()

    def run(self, count, function, *arguments, **options):
        """Each rank's result. If any raised, so does this."""
        outcomes = self.attempt(count, function, *arguments, **options)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    def attempt(self, count, function, *arguments, **options):
        """Each rank's result, or its exception."""
        if not self._processes:
            self._start()
        outcomes, end = {}, time.monotonic() + DEADLINE
        try:
            with tempfile.TemporaryDirectory() as folder:
                for pipe in self._pipes[:count]:
                    pipe.send_bytes(_dumps((count, str(Path(folder, "store")), function, arguments, options)))
                while waiting := [pipe for pipe in self._pipes[:count] if pipe not in outcomes]:
                    if not (ready := multiprocessing.connection.wait(waiting, max(0, end - time.monotonic()))):
                        raise TimeoutError(f"{len(waiting)} ranks did not answer; the others gave {outcomes.values()}")
                    outcomes |= {pipe: pickle.loads(pipe.recv_bytes()) for pipe in ready}
        except BaseException:
            self.stop()
            raise
        return [outcomes[pipe] for pipe in self._pipes[:count]]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        # The fork server of Python 3.12 ignores `sys.path`, and passes over a module that it cannot find.
        before = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), before]))
        try:
            for rank in range(self._count):
                ours, theirs = self._context.Pipe()
                self._processes.append(
                    self._context.Process(target=_serve, args=(rank, self._device, self._preload, theirs), daemon=True)
                )
                self._processes[-1].start()
                self._pipes.append(ours)
                theirs.close()
        finally:
            os.environ.pop("PYTHONPATH") if before is None else os.environ.update(PYTHONPATH=before)


class _Pickler(pickle.Pickler):
    """Tensors go as plain bytes, since importing Megatron-Core breaks torch's own way of unpickling them."""

    def reducer_override(self, value):
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, value.shape)


def _tensor(data, dtype, shape):
    return torch.tensor(data).view(dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)


def _dumps(value):
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _serve(rank, device, preload, pipe):
    """Imports what a case needs, and runs it in a fork. A process group's threads outlive it, and would pile up."""
    torch.set_num_threads(1)
    faulthandler.enable()
    for module in preload:  # if another pool started the fork server
        importlib.import_module(module)
    lifeline, held = os.pipe()
    with contextlib.suppress(EOFError):
        while True:
            case = pickle.loads(pipe.recv_bytes())
            gc.freeze()  # or the fork's first collection would copy every page
            if not (child := os.fork()):
                os.close(held)
                threading.Thread(target=lambda: (os.read(lifeline, 1), os._exit(1)), daemon=True).start()
                try:
                    pipe.send_bytes(_dumps(_outcome(rank, device, *case)))
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            if os.waitpid(child, 0)[1]:
                return


def _outcome(rank, device, count, store, function, arguments, options):
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=DEADLINE / 2), count, rank)
    leaving = dist.new_group(backend="gloo")
    try:
        outcome = function(*arguments, **options)
    except Exception as error:
        error.add_note(f"on rank {rank}:\n{traceback.format_exc()}")
        outcome = error
    with contextlib.suppress(RuntimeError):  # none leaves while another may still be reading what it sent
        dist.all_reduce(torch.zeros(1), group=leaving, async_op=True).wait(datetime.timedelta(seconds=20))
    return outcome
