"""Ranks on gloo that start once and run many cases.

    with Ranks(4) as ranks:
        first, second = ranks.run(2, function, *arguments)

A case runs on the first few ranks, in forks that have a default process group of that size. The next case of that size
runs in the same forks, unless one raised: torch's plans for sharded tensors and our probes of a model cost more than
a case does, and both are cached in the process.
The function must be at the top level of a module in `tests/` that is not a test file, since the ranks import it by
name.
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
import signal
import tempfile
import threading
import time
import traceback
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

DEADLINE = 300  # seconds for a case

get_checkpoint_conversion_mapping("llama")  # it compiles a thousand patterns, which each fork would do again


class Ranks:
    def __init__(self, count, device="cpu", preload=(), fresh=False):
        """The ranks are forks of one process, which imports the modules in `preload` for them all.

        With `fresh`, and on GPUs, each case has new forks and a new process group.
        """
        self._count, self._device, self._preload, self._processes, self._pipes = count, device, preload, [], []
        self._fresh, self._stores = fresh or device != "cpu", {}  # by their count, where the living forks met
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._context = multiprocessing.get_context("forkserver")
        # The first pool starts the fork server of all later ones, and most of those need `learner_cases`.
        self._context.set_forkserver_preload([__name__, *preload, *([] if self._fresh else ["learner_cases"])])

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.stop()
        self._folder.cleanup()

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
        store = self._stores.pop(count, None) or str(Path(self._folder.name, uuid.uuid4().hex))
        outcomes, end = {}, time.monotonic() + DEADLINE
        try:
            for pipe in self._pipes[:count]:
                pipe.send((count, store, self._fresh, _dumps((function, arguments, options))))
            while waiting := [pipe for pipe in self._pipes[:count] if pipe not in outcomes]:
                if not (ready := multiprocessing.connection.wait(waiting, max(0, end - time.monotonic()))):
                    raise TimeoutError(f"{len(waiting)} ranks did not answer; the others gave {outcomes.values()}")
                outcomes |= {pipe: pickle.loads(pipe.recv_bytes()) for pipe in ready}
        except BaseException:
            self.stop()
            raise
        if not self._fresh and not any(isinstance(outcome, BaseException) for outcome in outcomes.values()):
            self._stores[count] = store
        return [outcomes[pipe] for pipe in self._pipes[:count]]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes, self._stores = [], [], {}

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
    """Hands each case to the fork for its count of ranks. A new store means a new process group, and so a new fork."""
    torch.set_num_threads(1)
    faulthandler.enable()
    for module in preload:  # if another pool started the fork server
        importlib.import_module(module)
    lifeline, forks = os.pipe(), {}
    with contextlib.suppress(EOFError):  # the pool has stopped, or a fork has died
        while True:
            count, store, fresh, case = pipe.recv()
            if count in forks and forks[count].store != store:
                forks.pop(count).end()
            if count not in forks:
                pickle.loads(case)  # which imports what it needs, for later forks too
                forks[count] = _Fork(rank, device, count, store, lifeline)
            forks[count].pipe.send_bytes(case)
            outcome = forks[count].pipe.recv_bytes()
            if fresh:
                forks.pop(count).end()
            pipe.send_bytes(outcome)


class _Fork:
    """Runs cases in one process group. A group's threads outlive it, and would pile up in the rank itself."""

    def __init__(self, rank, device, count, store, lifeline):
        self.store, (self.pipe, theirs) = store, multiprocessing.Pipe()
        gc.freeze()  # or the fork's first collection would copy every page
        self._pid = os.fork()
        if not self._pid:
            try:
                os.close(lifeline[1])
                threading.Thread(target=lambda: (os.read(lifeline[0], 1), os._exit(1)), daemon=True).start()
                leaving = _join(rank, device, count, store)
                while True:
                    theirs.send_bytes(_dumps(_outcome(rank, leaving, *pickle.loads(theirs.recv_bytes()))))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()

    def end(self):
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def _join(rank, device, count, store):
    """Starts the default process group, and returns another for the ranks to wait in after a case."""
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=DEADLINE / 2), count, rank)
    return dist.new_group(backend="gloo")


def _outcome(rank, leaving, function, arguments, options):
    try:
        outcome = function(*arguments, **options)
    except Exception as error:
        error.add_note(f"on rank {rank}:\n{traceback.format_exc()}")
        outcome = error
    with contextlib.suppress(RuntimeError):  # none leaves while another may still be reading what it sent
        dist.all_reduce(torch.zeros(1), group=leaving, async_op=True).wait(datetime.timedelta(seconds=20))
    return outcome
