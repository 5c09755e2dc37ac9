"""What the config means for the engines: where they run, how weights reach them, and what cannot work."""

import importlib.util
import logging
import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from skyrl_train.assembly.parts import Parts
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.engines import EngineKeys, SyncMethod
from skyrl_train.config.schema import in_process
from skyrl_train.error import ConfigError

logger = logging.getLogger(__name__)

DEFAULT_CUDA_HOME = "/usr/local/cuda"
_SYNC = "generator.weight_sync_backend"


def sends_adapter(config: SkyRLConfig) -> bool:
    """SGLang and vLLM must be started for one, and sample slower with it, so `auto` sends them merged weights."""
    chosen, native = config.generator.weight_sync_backend, config.generator.backend == "native"
    return chosen == "adapter" or chosen == "auto" and native and config.trainer.policy.model.lora.rank > 0


def sync_method(parts: Parts, colocated: bool) -> SyncMethod:
    """For engines in other processes. `colocated`: they take turns with the learner on its devices."""
    config, generator, on_ray = parts.config, parts.config.generator, parts.config.trainer.placement.on_ray
    shares_gpus = colocated and parts.device.type == "cuda"
    shares_all = shares_gpus and (
        on_ray or engine_count(generator) * generator.inference_engine_tensor_parallel_size == 1
    )
    if generator.weight_sync_backend == "ipc" and not shares_all:
        raise ConfigError(f"{_SYNC}=ipc needs a rank of the learner on each engine's GPU; use auto")
    if generator.weight_sync_backend == "broadcast" and shares_gpus:
        raise ConfigError(f"{_SYNC}=broadcast: NCCL cannot join two processes on one GPU; use auto")
    if generator.weight_sync_backend != "auto":
        return generator.weight_sync_backend
    if sends_adapter(config):
        return "adapter"
    # Another environment has a torch and an NCCL of its own, which need not agree with the learner's. Files always do.
    if generator.engine_python or generator.remote_inference_engine_urls:
        return "disk"
    if shares_all:
        return "ipc"
    return "broadcast" if on_ray and not shares_gpus and generator.backend != "vllm" else "disk"


def engine_count(generator: EngineKeys) -> int:
    return len(generator.remote_inference_engine_urls) or generator.num_inference_engines


def engine_url(given: str) -> str:
    """Takes `host:port`, and the base of an OpenAI-compatible API, too."""
    url = (given if "://" in given else f"http://{given}").rstrip("/").removesuffix("/v1")
    try:
        split = urlsplit(url)
        if split.scheme in ("http", "https") and split.hostname and split.port != 0 and not split.username:
            return url
    except ValueError:
        pass
    shown = given.rpartition("@")[2]
    raise ConfigError(f"generator.remote_inference_engine_urls: '{shown}' is not of the form http://host:port")


def check_engines(parts: Parts, trains: bool = True) -> None:
    """Refuses what no server could do, and lifts the native cache's limit from the others."""
    config, generator = parts.config, parts.config.generator
    if in_process(config):
        return
    urls = [*map(engine_url, generator.remote_inference_engine_urls)]
    if len(set(urls)) < len(urls):
        raise ConfigError("generator.remote_inference_engine_urls names an engine twice")
    _check_sync(parts)
    if generator.backend == "vllm" and trains:
        _check_vllm_logprobs(config)
    if generator.backend != "native":
        if generator.kv_cache_tokens is None and (generator.backend == "vllm" or parts.device.type == "cuda"):
            parts.limit_context(None)
        if not urls:
            _check_launch(parts)


def _check_sync(parts: Parts) -> None:
    trainer, generator = parts.config.trainer, parts.config.generator
    backend, launches = generator.backend, not generator.remote_inference_engine_urls
    # A cluster or a trainer may have GPUs that this process has not seen yet.
    unseen = trainer.device == "auto" and trainer.placement.elsewhere
    on_cpu = parts.device.type == "cpu" and not unseen
    problems = [
        ("memory", True, "the engines are not in the learner's process"),
        ("adapter", not trainer.policy.model.lora.rank, "trainer.policy.model.lora.rank is 0"),
        ("adapter", backend == "sglang" and launches and on_cpu, "SGLang's LoRA needs a GPU"),
        ("delta", backend != "native", "only the native engine can apply our deltas"),
        ("ipc", not launches, "engines at URLs are not on the learner's GPUs"),
        ("ipc", on_cpu, "it shares a GPU's memory, and the run is on a CPU"),
        ("broadcast", backend == "vllm" and on_cpu, "vLLM takes one only from a GPU"),
    ]
    for method, applies, problem in problems:
        if applies and method == generator.weight_sync_backend:
            raise ConfigError(f"{_SYNC}={method} cannot work, since {problem}; use auto")


def _check_vllm_logprobs(config: SkyRLConfig) -> None:
    sampling = config.generator.sampling_params
    if sampling.temperature != 1 and (sampling.top_p < 1 or sampling.top_k > 0):
        raise ConfigError(
            "vLLM gives logprobs either before the temperature or after top-k and top-p, and training needs those "
            "in between; in generator.sampling_params set temperature=1, or leave top_k and top_p unset"
        )


def _check_launch(parts: Parts) -> None:
    generator, backend = parts.config.generator, parts.config.generator.backend
    if (heads := parts.model.config.num_attention_heads) % generator.inference_engine_tensor_parallel_size:
        raise ConfigError(f"generator.inference_engine_tensor_parallel_size must divide the model's {heads} heads")
    if parts.config.trainer.placement.on_ray or parts.planned_only:  # the engines' machines have their own files
        return
    if generator.engine_python is None and importlib.util.find_spec(backend) is None:
        raise ConfigError(
            f"{backend} is not installed; install skyrl-train's extra '{backend}', "
            "or set generator.engine_python to the Python of an environment that has it"
        )
    if generator.engine_python is not None and not shutil.which(Path(generator.engine_python).expanduser()):
        raise ConfigError(f"generator.engine_python: '{generator.engine_python}' is not a program")


def check_cuda_compiler() -> None:
    """SGLang compiles some of its GPU kernels as it starts. These are the places in which it looks."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if not (shutil.which("nvcc", path=f"{home or DEFAULT_CUDA_HOME}/bin") or not home and shutil.which("nvcc")):
        logger.warning(
            "SGLang compiles kernels with nvcc, and there is none %s; install the CUDA toolkit, or set CUDA_HOME",
            f"in {home}/bin" if home else f"on PATH or in {DEFAULT_CUDA_HOME}/bin",
        )
