"""The compute thread."""

import asyncio
import os
import sys
import time

import pytest
import torch

from skyrl_train.compute import compute


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads from /proc")
def test_the_callers_openmp_team_ends_when_it_hands_work_over():
    """With more of its threads than cores, OpenMP sleeps between operations, and sampling takes twice as long."""

    def threads():
        return {*os.listdir("/proc/self/task")}

    asyncio.run(compute(int))
    before, usual = threads(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        started = threads()
        torch.ones(10**6).sum()
        team = threads() - started - before
        assert len(team) == 2
        asyncio.run(compute(int))
        deadline = time.monotonic() + 10
        while team & threads() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not team & threads()
        assert torch.ones(10**6).sum() == 10**6 and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(usual)
