"""The keys of `generator` that choose the engines, and how weights reach them."""

from collections.abc import Iterator
from typing import Any, Literal

from skyrl_train.config.section import Count, Positive, Section, Share, Text, Texts

type SyncMethod = Literal["memory", "broadcast", "ipc", "disk", "adapter", "delta"]


class EngineKeys(Section):
    backend: Literal["native", "sglang", "vllm", "openai"] = "native"
    """`openai`, for `eval` and `synthesize`, asks `endpoint` for the model that `trainer.policy.model.path` names."""
    num_inference_engines: Count = 1
    """Engines to launch."""
    inference_engine_tensor_parallel_size: Count = 1
    """GPUs of each SGLang or vLLM engine."""
    remote_inference_engine_urls: Texts = ()
    """Engines that are running already, to use instead of launching any."""
    engine_python: Text | None = None
    """The Python of the environment that has SGLang or vLLM. Unset: this one."""
    gpu_memory_utilization: Share = 0.8
    """The share of its GPUs' memory that an SGLang or vLLM engine takes. One that takes turns with a learner
    [gets less](gpu.md#will-it-fit) if the learner needs the room."""
    engine_init_kwargs: dict[str, Any] = {}
    """More options for SGLang's or vLLM's server."""
    engine_timeout: Positive = 120.0
    """Seconds for an engine's server to show that it is alive. Then its requests go to the others."""
    weight_sync_backend: Literal["auto", "memory", "broadcast", "ipc", "disk", "adapter", "delta"] = "auto"
    """How new weights reach the engines."""
    weight_sync_bucket_mb: Positive = 256.0
    """MiB of weights that are gathered and sent at once. A larger tensor goes alone."""
    weight_sync_snapshot_interval: Count = 50
    """Every so many syncs by `delta`, one has the whole weights, and a lost engine can come back."""
    weight_sync_check: bool = True
    """[Compare digests](engines.md#checking-a-sync) of the learner's and the engines' weights after the first syncs."""
    weight_sync_timeout: Positive = 600.0
    """Seconds for each of an engine's steps in a sync."""


def idle_engine_keys(keys: EngineKeys) -> Iterator[tuple[str, str]]:
    prefix = r"generator\."
    of_the_server = "inference_engine_tensor_parallel_size|gpu_memory_utilization|engine_init_kwargs|engine_python"
    if keys.backend not in ("sglang", "vllm"):
        yield rf"{prefix}({of_the_server})", "generator.backend is neither sglang nor vllm"
    if keys.backend == "openai":
        yield rf"{prefix}(.*inference_engine.*|engine_timeout|weight_sync_.*)", "an endpoint runs its own model"
    if keys.remote_inference_engine_urls:
        launching = "num_inference_engines|gpu_memory_utilization|engine_init_kwargs|engine_python"
        yield rf"{prefix}({launching})", "generator.remote_inference_engine_urls names engines that run already"
    if keys.weight_sync_backend != "delta":
        yield rf"{prefix}weight_sync_snapshot_interval", "generator.weight_sync_backend is not delta"
    if keys.weight_sync_backend in ("memory", "adapter"):
        yield rf"{prefix}weight_sync_bucket_mb", f"a sync by {keys.weight_sync_backend} has no buckets"
