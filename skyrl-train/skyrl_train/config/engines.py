"""The keys of `generator` that choose the engines, and how weights reach them."""

from collections.abc import Iterator
from typing import Any, Literal

from skyrl_train.config.section import Count, Section, Share, Texts


class EngineKeys(Section):
    backend: Literal["native", "sglang", "vllm", "openai"] = "native"
    """`openai`, for `eval` and `synthesize`, asks `endpoint` for the model that `trainer.policy.model.path` names."""
    num_inference_engines: Count = 1
    """Engines to launch."""
    inference_engine_tensor_parallel_size: Count = 1
    """GPUs of each SGLang or vLLM engine."""
    remote_inference_engine_urls: Texts = ()
    """Engines that are running already, to use instead of launching any."""
    gpu_memory_utilization: Share = 0.8
    """The share of its GPUs' memory that an SGLang or vLLM engine takes."""
    engine_init_kwargs: dict[str, Any] = {}
    """More options for SGLang's or vLLM's server."""
    weight_sync_backend: Literal["auto", "memory", "broadcast", "ipc", "disk", "adapter", "delta"] = "auto"
    """How new weights reach the engines."""


def idle_engine_keys(keys: EngineKeys) -> Iterator[tuple[str, str]]:
    if keys.backend not in ("sglang", "vllm"):
        options = r"generator\.(inference_engine_tensor_parallel_size|gpu_memory_utilization|engine_init_kwargs)"
        yield options, "generator.backend is neither sglang nor vllm"
