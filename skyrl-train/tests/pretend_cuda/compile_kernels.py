"""Compiles each GPU kernel of ours to an H100's binary, with no GPU. Run it by `python -m pretend_cuda --driver-only`.

A kernel is a use of `torch.compile` or of Triton in skyrl_train. One that is not in `KERNELS` fails this check.
"""

# ruff: noqa: E402
import functools
import os
import re
import sys
from pathlib import Path
from unittest import mock

import torch.utils._triton

import pretend_cuda

# The compiler reads these as it is imported.
torch.utils._triton.has_triton = lambda *args, **kwargs: True
os.environ |= dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), os.environ[pretend_cuda.VARIABLE])

import torch
import triton
from functorch.compile import make_boxed_func
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.utils import counters
from torch._inductor import compile_fx, config
from torch._inductor.runtime import triton_heuristics
from torch._subclasses import fake_tensor
from triton.backends.compiler import GPUTarget

import skyrl_train
from pretend_cuda.runtime import H100
from skyrl_train.inference_engines.native import decode_kernel
from skyrl_train.models import fused_layers
from skyrl_train.models.flex_attention import attend_by_blocks, block_mask
from skyrl_train.packing import Segment

FAKE = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


class Sm90:
    """In the place of Triton's driver."""

    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, H100.warp_size))
    get_current_device = staticmethod(lambda: 0)
    get_current_stream = staticmethod(lambda device: 0)
    get_active_torch_device = staticmethod(lambda: torch.device("cuda", 0))


def compile_without_running():
    """Makes `torch.compile` go all the way to binaries and then run the plain graph. Returns the list of binaries."""
    torch.cuda._exchange_device, torch.cuda._maybe_exchange_device = lambda index: 0, lambda index: 0
    fake_tensor.init_gpu_context, fake_tensor._avoid_device_init = lambda device: None, lambda: True
    triton.runtime.driver.set_active(Sm90())
    CudaInterface.Worker.get_device_properties = staticmethod(lambda device=None: H100)
    CudaInterface.Worker.current_device = staticmethod(lambda: 0)
    triton_heuristics.CachingAutotuner._make_launchers = lambda self: None
    triton_heuristics.triton_helpers.set_driver_to_gpu = lambda: None
    config.compile_threads, torch._functorch.config.enable_autograd_cache = 1, False
    config.fx_graph_cache = config.use_static_cuda_launcher = False
    config.pattern_matcher = config.dynamic_scale_rblock = False
    torch._C._set_multithreading_enabled(False)

    def lower(graph, inputs, **options):
        compile_fx.compile_fx_inner(graph, inputs, **options)
        return make_boxed_func(graph.forward)

    def backend(graph, inputs, options=None):
        return compile_fx.compile_fx(graph, inputs, inner_compile=lower, config_patches=options)

    binaries, compile_triton = [], triton.compile
    triton.compile = lambda *args, **kwargs: binaries.append(compile_triton(*args, **kwargs)) or binaries[-1]
    triton.compiler.compile = triton.compile
    torch.compile = functools.partial(torch.compile, backend=backend)
    return binaries


def on_gpu(tensor):
    with FAKE:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda:0")


def flex_attention(*, trains):
    """On a tree that forks, with Qwen3's heads."""
    nodes = 8000
    mask = block_mask(
        [Segment(0, 150, nodes), Segment(150, 4000, 4000), Segment(4000, nodes, nodes)], torch.device("cpu")
    )
    vars(mask).update({name: on_gpu(part) for name, part in vars(mask).items() if isinstance(part, torch.Tensor)})
    for cell in mask.mask_mod.__closure__:
        cell.cell_contents = on_gpu(cell.cell_contents)
    with FAKE, torch.set_grad_enabled(trains):
        options = {"dtype": torch.bfloat16, "device": "cuda:0", "requires_grad": trains}
        inputs = [torch.empty(1, nodes, heads, 128, **options).transpose(1, 2) for heads in (16, 8, 8)]
        out = attend_by_blocks(*inputs, mask, 128**-0.5)
        if trains:
            out.sum().backward()


def decode_attention(dtype, heads, kv_heads, dim, cap):
    """Through the launcher itself, so that the arguments and what is specialized on them are a real call's."""
    jitted = decode_kernel._attend

    class Compiling:
        def __getitem__(self, grid):
            return functools.partial(jitted.warmup, grid=grid)

    query, cache = torch.empty(8, heads, dim, dtype=dtype), torch.empty(99, 2, kv_heads, dim, dtype=dtype)
    with mock.patch.object(decode_kernel, "_attend", Compiling()):
        decode_kernel.launch(query, cache, *torch.zeros(2, 16, dtype=torch.int32), 4, 2**30, cap)


def fused_layer(function, *args):
    """With a row's shape and a type for each tensor. Once it is proved, no number of rows may compile it again."""

    def call(rows):
        def made(shape, dtype):
            return torch.empty([rows if size is ... else size for size in shape], dtype=dtype, device="cuda:0")

        compiler(function, *(made(*each) if isinstance(each, tuple) else each for each in args))

    compiler, before = fused_layers.Compiler(), counters["stats"]["unique_graphs"]
    with FAKE, torch.no_grad(), mock.patch.object(fused_layers, "_agree", lambda found, expected: True):
        call(8000)
        with torch.compiler.set_stance("fail_on_recompile"):
            for rows in (2, 128, 1024, 4097, 16384, 2**19):
                call(rows)
    if not compiler.works:
        sys.exit(f"{function.__name__} gave way")
    if (graphs := counters["stats"]["unique_graphs"] - before) != 1:
        sys.exit(f"{function.__name__} was compiled {graphs} times")


def fused_layers_of_qwen3():
    """At the widths of Qwen3-0.6B, in bfloat16."""
    half, full = torch.bfloat16, torch.float32
    hidden, head, wide, angles = (..., 1024), (..., 128), ((..., 3072), half), ((..., 1, 128), full)
    rotated = ((..., 16, 128), half), ((..., 8, 128), half), angles, angles
    calls = {
        "a block's norm": (fused_layers._rms_norm, (hidden, full), ((1024,), full), 1e-6, half),
        "its gradient": (fused_layers._rms_norm_gradient, (hidden, half), (hidden, full), ((1024,), full), 1e-6, True),
        "a head's norm": (fused_layers._rms_norm, (head, half), ((128,), half), 1e-6, half),
        "that one's": (fused_layers._rms_norm_gradient, (head, half), (head, half), ((128,), half), 1e-6, True),
        "gating": (fused_layers._gating, wide, wide),
        "gating's gradient": (fused_layers._gating_gradient, wide, wide, wide, True),
        "rotation": (fused_layers._rotation, *rotated),
        "rotation's gradient": (fused_layers._rotation_gradient, *rotated),
    }
    return {name: (functools.partial(fused_layer, *call), 1) for name, call in calls.items()}


# By the file that holds it: each way in which a kernel is called, and the fewest binaries that this must give.
KERNELS = {
    "inference_engines/native/decode_kernel.py": {
        "Qwen3's heads": (functools.partial(decode_attention, torch.bfloat16, 32, 8, 128, 0.0), 1),
        "wide, capped heads in float32": (functools.partial(decode_attention, torch.float32, 8, 1, 192, 50.0), 1),
    },
    "models/flex_attention.py": {
        "scoring": (functools.partial(flex_attention, trains=False), 1),
        "training": (functools.partial(flex_attention, trains=True), 2),
    },
    "models/fused_layers.py": fused_layers_of_qwen3(),
}


def main():
    source = Path(skyrl_train.__file__).parent
    has_kernels = re.compile(r"torch\.compile\b|import triton|from triton")
    files = {str(path.relative_to(source)) for path in source.rglob("*.py") if has_kernels.search(path.read_text())}
    if files != KERNELS.keys():
        sys.exit(f"these have kernels: {sorted(files)}; {Path(__file__).name} compiles those of {sorted(KERNELS)}")
    binaries, total = compile_without_running(), 0
    for file, calls in KERNELS.items():
        for name, (call, fewest) in calls.items():
            binaries.clear()
            call()
            if sum(bool(binary.asm["cubin"]) and "sm_90" in binary.asm["ptx"] for binary in binaries) < fewest:
                sys.exit(f"{file}, {name}: fewer than {fewest} binaries for sm_90")
            if max(binary.metadata.shared for binary in binaries) > H100.shared_memory_per_block_optin:
                sys.exit(f"{file}, {name}: a kernel needs more shared memory than an H100 has")
            total += len(binaries)
    print(f"binaries for sm_90: {total}")


if __name__ == "__main__":
    main()
