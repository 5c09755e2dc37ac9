"""Choosing the device and the number type."""

import functools
import logging
import os
import re
import shutil
import subprocess

import torch

from skyrl_train.error import ConfigError

logger = logging.getLogger(__name__)

ASK_SECONDS = 20.0


def choose_device(name: str) -> torch.device:
    """Turns `trainer.device` into a device.

    `auto` takes the CPU if it must, and says so if the machine has a GPU all the same.
    """
    if name == "cpu":
        return torch.device("cpu")
    if can_use_gpu():
        return torch.device("cuda")
    if name == "cuda":
        cause = why_no_gpu() or "torch finds no GPU"
        raise ConfigError(f"trainer.device is 'cuda', but {cause}. Set it to 'cpu' or 'auto' to do without one")
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and (unusable := why_no_gpu()):  # hidden on purpose
        logger.warning("running on the CPU, since %s. Set trainer.device=cpu if that is what you want", unusable)
    return torch.device("cpu")


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Turns a dtype setting into the type to compute in.

    On a CPU `auto` is float32: most have no bfloat16 instructions, and emulate them several times slower.
    """
    if name != "auto":
        return getattr(torch, name)
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def can_use_gpu() -> bool:
    return torch.cuda.is_available() and _too_old() is None


def gpu_bytes() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory


def why_no_gpu() -> str | None:
    """Why torch cannot use this machine's GPU. None if it has none."""
    if torch.cuda.is_available():
        return _too_old()
    if (answer := _ask_driver()) is None:
        return None
    first_line = (answer.stdout + answer.stderr).strip().partition("\n")[0]
    if answer.returncode:
        return f"NVIDIA's driver does not work (nvidia-smi says: {first_line})"
    name, _, driver = first_line.rpartition(", ")
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA, and cannot use the {name}; install a CUDA build"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
    setting = "" if hidden is None else f" with CUDA_VISIBLE_DEVICES='{hidden}'"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = re.split(r"\.\s|\n", str(error).strip())[0]
        if "too old" in cause:
            return (
                f"the {name}'s driver, {driver}, is too old for a torch that was built for CUDA {torch.version.cuda}; "
                "update the driver, or install a build of torch for an older CUDA"
            )
        return f"torch cannot use the {name}{setting}: {cause}"
    return f"torch does not see the {name}{setting}"


def _too_old() -> str | None:
    """Why the GPU is too old for this build of torch, or None.

    Such a GPU counts as available, and then fails at its first kernel.
    """
    built_for = [int(found[1]) for arch in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", arch))]
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor >= min(built_for, default=0):
        return None
    return (
        f"the {torch.cuda.get_device_name()} has compute capability {major}.{minor}, and this torch needs "
        f"{min(built_for) / 10}; install a build of torch for an older CUDA"
    )


@functools.cache
def _ask_driver() -> subprocess.CompletedProcess[str] | None:
    if (program := shutil.which("nvidia-smi")) is None:
        return None
    words = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(words, capture_output=True, text=True, timeout=ASK_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(words, 1, "", str(error))
