"""A pretend CUDA device, to test GPU code without a GPU. `python -m pretend_cuda` starts a program on it.

Its tensors say `cuda:0` and hold their numbers in host memory. So it finds what CUDA would refuse, checks the
arithmetic, and counts memory. It knows nothing of speed, streams, NCCL or IPC, and attention kernels have stand-ins.
It needs Linux, a C compiler and a CUDA build of torch.
"""

import os

VARIABLE = "SKYRL_PRETEND_CUDA"  # the folder of the driver's stand-in, in a process that has it loaded


def is_on():
    return VARIABLE in os.environ
