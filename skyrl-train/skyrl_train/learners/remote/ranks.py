"""Making every rank carry out each call, and agree on how it went."""

import json
import os
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from skyrl_train.error import ConfigError, Error, LearnerLost

HEARTBEAT_SECONDS = 5.0  # an idle rank 0 shares an empty call this often, so the others need no endless wait
STRANDED_SECONDS = 20.0
_FAILURE_BYTES = 4096


def join_ranks(device: torch.device, timeout: float) -> None:
    """Joins the ranks that torchrun's variables describe. Without them this process is the only one."""
    backend, deadline = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timedelta(seconds=timeout)
    if device.type == "cuda":
        if (local := int(os.environ.get("LOCAL_RANK", 0))) >= torch.cuda.device_count():
            raise ConfigError(f"this node has {torch.cuda.device_count()} GPUs, and more ranks than that")
        torch.cuda.set_device(local)
    if "RANK" in os.environ:
        dist.init_process_group(backend, timeout=deadline)
    else:
        dist.init_process_group(backend, timeout=deadline, store=dist.HashStore(), rank=0, world_size=1)


class Relay:
    """Passes rank 0's calls on to the other ranks."""

    def __init__(self, carry_out: Callable[[bytes], bytes], timeout: float) -> None:
        self._carry_out = carry_out
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))

    def follow(self) -> None:
        """Carries out rank 0's calls for ever. Every other rank runs this."""
        while True:
            self.run(b"")

    def run(self, call: bytes) -> bytes | dict[str, str]:
        """Carries out rank 0's call on every rank. Returns its answer, or the first failure's `kind` and `message`."""
        try:
            call = self._shared(call)
        except RuntimeError as error:
            raise LearnerLost(f"another rank is gone: {error}") from error
        if not call:
            return b""
        answer, failure = b"", {}
        try:
            answer = self._carry_out(call)
        except Exception as error:
            if not isinstance(error, Error | OSError):
                traceback.print_exc()
            kind = "OSError" if isinstance(error, OSError) else type(error).__name__
            failure = {"kind": kind, "message": str(error)}
        failures = self._gathered(failure)
        failed = [rank for rank, each in enumerate(failures) if each]
        if not failed:
            return answer
        where = "" if len(failed) == len(failures) else f"rank {failed[0]}: "
        return {**failures[failed[0]], "message": where + failures[failed[0]]["message"]}

    def _shared(self, call: bytes) -> bytes:
        size = torch.tensor(len(call))
        dist.broadcast(size, 0, group=self._group)
        if not size or dist.get_world_size() == 1:
            return call
        data = torch.frombuffer(bytearray(call or int(size)), dtype=torch.uint8)
        dist.broadcast(data, 0, group=self._group)
        return call or data.numpy().tobytes()

    def _gathered(self, failure: dict[str, str]) -> list[dict[str, str]]:
        """Gathers every rank's failure, which is empty if it had none. If no rank failed, the list is.

        A rank that failed alone may have left the others in a collective. Then only its exit frees them.
        """
        text = json.dumps(failure, ensure_ascii=False).encode(errors="replace")
        if len(text) > _FAILURE_BYTES:
            return self._gathered({**failure, "message": failure["message"][: len(failure["message"]) // 2]})
        own = torch.frombuffer(bytearray(text.ljust(_FAILURE_BYTES)), dtype=torch.uint8)
        failed, everyone = torch.tensor(len(failure)), list[torch.Tensor]()
        try:
            work: Any = dist.all_reduce(failed, group=self._group, async_op=True)
            work.wait(timedelta(seconds=STRANDED_SECONDS if failure else 0))  # 0: the group's own deadline
            if failed:
                everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
                dist.all_gather(everyone, own, group=self._group)
        except RuntimeError as error:
            cause = f"{failure['kind']}: {failure['message']}" if failure else f"another rank is gone: {error}"
            raise LearnerLost(f"rank {dist.get_rank()} stops: {cause}") from error
        return [json.loads(each.numpy().tobytes()) for each in everyone]
