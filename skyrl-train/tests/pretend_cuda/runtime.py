"""What `torch.cuda` answers on the pretend device. It patches torch alone."""

import contextlib
import ctypes
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._device import _device_constructors

from pretend_cuda import graphs, kernels, memory
from pretend_cuda.tensor import STAND_INS, CudaTensor, OnPretendDevice

H100 = SimpleNamespace(
    name="Pretend H100",
    gcnArchName="Pretend H100",
    uuid="pretend",
    major=9,
    minor=0,
    total_memory=memory.TOTAL,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    clock_rate=1_980_000,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 * 2**20,
)
_NO_CONTEXT = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int8)(lambda device: False)


def install_driver():
    """Lets a tensor name the device, and autograd run over such tensors."""
    if torch.version.cuda is None:
        raise SystemExit("the pretend device needs a CUDA build of torch, to tell which operators CUDA has")
    c10 = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libc10_cuda.so")
    c10["_ZN3c104cuda9_internal20setHasPrimaryContextEPFbaE"](_NO_CONTEXT)  # pragma: allowlist secret
    torch.zeros((), requires_grad=True).backward()  # autograd starts its threads now, while there is no device
    torch._C._ensureCUDADeviceGuardSet()
    torch.cuda.is_available = torch._C._accelerator_isAvailable = lambda: False
    ctypes.c_int8.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), "pretend_devices").value = 8  # as torch's device guard
    _answer(
        _lazy_init=None,
        current_device=0,
        is_bf16_supported=True,
        get_device_properties=H100,
        get_device_name=H100.name,
        get_device_capability=(H100.major, H100.minor),
    )


def install_device():
    """For all threads that start later. The calling one needs `in_this_thread`."""
    # Only now, since dynamo, which these import, keeps the functions of `torch.cuda` that it finds.
    from torch.nn.attention import flex_attention, varlen

    _answer(
        is_available=True,
        device_count=1,
        get_arch_list=["sm_90"],
        is_current_stream_capturing=False,
        **dict.fromkeys(("empty_cache", "synchronize", "set_device", "manual_seed_all")),
    )
    torch.cuda.memory_allocated = lambda device=None: memory.allocated
    torch.cuda.max_memory_allocated = lambda device=None: memory.peak
    torch.cuda.reset_peak_memory_stats = lambda device=None: memory.reset_peak()
    for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
        setattr(torch.optim.Optimizer, name, lambda self: None)
    torch.compile = lambda function, **options: function  # compile_kernels.py does that
    _stand_in(F, "scaled_dot_product_attention")
    torch.cuda.CUDAGraph, torch.cuda.graph = graphs.Graph, graphs.capturing
    STAND_INS["skyrl::attend_in_parts"] = kernels.attend_in_parts
    _stand_in(F, "rms_norm")
    _stand_in(flex_attention, "flex_attention")
    _stand_in(varlen, "varlen_attn")
    _device_constructors()  # cached now, so that `with torch.device(...)` still knows the real `torch.tensor`
    torch.tensor = _reading_scalars(torch.tensor)
    threading.Thread._bootstrap_inner = in_this_thread()(threading.Thread._bootstrap_inner)


def _answer(**answers):
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)


def _stand_in(module, name):
    real, pretend = getattr(module, name), getattr(kernels, name)
    setattr(module, name, lambda first, *args, **kwargs: (pretend if first.is_cuda else real)(first, *args, **kwargs))


def _reading_scalars(tensor):
    """torch reads a list of a device's scalars with dispatch turned off, and so would ask the real driver."""

    def read(data, *args, **kwargs):
        if isinstance(data, list) and any(isinstance(each, CudaTensor) for each in data):
            data = [each.held if isinstance(each, CudaTensor) else each for each in data]
        return tensor(data, *args, **kwargs)

    return read


@contextlib.contextmanager
def in_this_thread():
    """A thread must leave it before it ends: torch would clean up after one when Python may be gone, and abort."""
    torch._C._set_only_lift_cpu_tensors(True)
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_multithreading_enabled(False)
    with OnPretendDevice():
        yield
