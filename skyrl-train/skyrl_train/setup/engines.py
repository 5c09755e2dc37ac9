"""Builds a run's engines and their weight sync, in this process or in others, and refuses what cannot work."""

import asyncio
import contextlib
import importlib.util
import logging
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch

from skyrl_train.cancellation import run_blocking
from skyrl_train.config import SkyRLConfig
from skyrl_train.config.generator import EngineKeys, SyncMethod
from skyrl_train.config.schema import in_process
from skyrl_train.error import ConfigError, EnginesLost, Error
from skyrl_train.inference_engines.native.engine import NativeEngine
from skyrl_train.inference_engines.remote.client import Client, EngineFault, Refusal, Terms, allow_many_connections
from skyrl_train.inference_engines.remote.native import NativeClient
from skyrl_train.inference_engines.remote.router import Ended, Replica, Router
from skyrl_train.inference_engines.remote.sglang import SglangClient
from skyrl_train.inference_engines.remote.vllm import VllmClient
from skyrl_train.models.anatomy import attention_heads
from skyrl_train.models.kept_products import KeptProducts
from skyrl_train.models.loading import skeleton
from skyrl_train.models.lora import EXPERTS
from skyrl_train.models.routes import route_shape
from skyrl_train.placement.launcher import Launcher
from skyrl_train.serving import api_key
from skyrl_train.setup.context import RunContext
from skyrl_train.setup.engine_commands import absolute, engine_command
from skyrl_train.setup.learners import strategy_of
from skyrl_train.weight_sync.base import Send
from skyrl_train.weight_sync.check import SyncCheck
from skyrl_train.weight_sync.layout import dtype_name, tied_to
from skyrl_train.weight_sync.memory import MemorySync
from skyrl_train.weight_sync.publisher import AdapterSync, BroadcastSync, DeltaSync, DiskSync, IpcSync, Publisher, Route

logger = logging.getLogger(__name__)

KEPT_PRODUCTS_BYTES = 1.5e9
DEFAULT_CUDA_HOME = "/usr/local/cuda"
_SYNC, _QUANTIZED = "generator.weight_sync_backend", "generator.quantization"
_SGLANG_REQUANTIZES = ("qwen2", "qwen3")  # the model types that its loader `flash_rl` takes

POLL_SECONDS, ASK_SECONDS, REMINDER_SECONDS, CLOSE_SECONDS = 0.25, 5.0, 60.0, 5.0

CLIENTS: dict[str, type[Client]] = {"native": NativeClient, "sglang": SglangClient, "vllm": VllmClient}


def sends_adapter(config: SkyRLConfig) -> bool:
    """Whether a weight sync sends only the adapter.

    SGLang and vLLM must be started for one, and sample slower with it, so `auto` sends them merged weights.
    """
    chosen, native = config.generator.weight_sync_backend, config.generator.backend == "native"
    return chosen == "adapter" or chosen == "auto" and native and _why_no_adapter(config) is None


def _why_no_adapter(config: SkyRLConfig) -> str | None:
    model = config.trainer.policy.model
    if not model.lora.rank:
        return "trainer.policy.model.lora.rank is 0"
    if model.quantization:
        return "the engine's base is not quantized as the learner's is"
    return "the engines take no adapter on experts" if EXPERTS in model.lora.target_modules else None


def sync_method(context: RunContext, colocated: bool) -> SyncMethod:
    """Chooses how weights reach engines in other processes.

    `colocated`: they take turns with the learner on its devices.
    """
    config, generator, on_ray = context.config, context.config.generator, context.config.trainer.placement.on_ray
    shares_gpus = colocated and context.device.type == "cuda"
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
    if generator.quantization and generator.backend == "sglang":  # it quantizes again only what comes from memory
        if shares_gpus and not shares_all:
            raise ConfigError(f"{_QUANTIZED} with SGLang needs a rank of the learner on each engine's GPU; use Ray")
        return "ipc" if shares_all else "broadcast"
    # Another environment has a torch and an NCCL of its own, which need not agree with the learner's. Files always do.
    if generator.engine_python or generator.remote_inference_engine_urls:
        return "disk"
    if shares_all:
        return "ipc"
    return "broadcast" if on_ray and not shares_gpus and generator.backend != "vllm" else "disk"


def engine_count(generator: EngineKeys) -> int:
    return len(generator.remote_inference_engine_urls) or generator.num_inference_engines


def engine_url(given: str, key: str = "generator.remote_inference_engine_urls") -> str:
    """Checks and normalises an engine's URL. It takes `host:port`, and the base of an OpenAI-compatible API, too."""
    url = (given if "://" in given else f"http://{given}").rstrip("/").removesuffix("/v1")
    try:
        split = urlsplit(url)
        if split.scheme in ("http", "https") and split.hostname and split.port != 0 and not split.username:
            return url
    except ValueError:
        pass
    shown = given.rpartition("@")[2]
    raise ConfigError(f"{key}: '{shown}' is not of the form http://host:port")


def engine_urls(config: SkyRLConfig) -> list[str]:
    """The URLs of the engines that run already."""
    urls = [*map(engine_url, config.generator.remote_inference_engine_urls)]
    if len(set(urls)) < len(urls):
        raise ConfigError("generator.remote_inference_engine_urls names an engine twice")
    return urls


def check_engines(context: RunContext, trains: bool = True) -> None:
    """Refuses what no server could do."""
    config, generator = context.config, context.config.generator
    if generator.quantization and generator.backend == "native":
        raise ConfigError(f"the native engine cannot sample in FP8; unset {_QUANTIZED}, or use sglang or vllm")
    if in_process(config):
        return
    _check_sync(context)
    if trains and context.traces.support:
        _check_support(config)
    elif generator.backend == "vllm" and trains:
        _check_vllm_logprobs(config)
    heads = min((layer.queries for layer in attention_heads(context.model.config)), default=0)
    if not engine_urls(config) and heads % generator.inference_engine_tensor_parallel_size:
        raise ConfigError(f"generator.inference_engine_tensor_parallel_size must divide the model's {heads} heads")


def _check_sync(context: RunContext) -> None:
    trainer, generator = context.config.trainer, context.config.generator
    backend, launches = generator.backend, not generator.remote_inference_engine_urls
    # A cluster or a trainer may have GPUs that this process has not seen yet.
    unseen = trainer.device == "auto" and trainer.placement.elsewhere
    on_cpu = context.device.type == "cpu" and not unseen
    quantized = generator.quantization is not None
    if quantized and on_cpu and launches:
        raise ConfigError(f"{_QUANTIZED} needs a GPU, and the run is on a CPU")
    if quantized and backend == "sglang" and (kind := context.model.config.model_type) not in _SGLANG_REQUANTIZES:
        raise ConfigError(f"{_QUANTIZED}: SGLang quantizes a sync only for qwen2 and qwen3, not for {kind}; use vllm")
    problems = [
        ("adapter", quantized, "a quantized engine takes the merged weights"),
        ("disk", quantized and backend == "sglang", "SGLang does not quantize weights that it reloads from files"),
        ("memory", True, "the engines are not in the learner's process"),
        ("adapter", bool(no_adapter := _why_no_adapter(context.config)), no_adapter),
        ("adapter", backend == "sglang" and launches and on_cpu, "SGLang's LoRA needs a GPU"),
        ("delta", backend != "native", "only the native engine can apply our deltas"),
        ("ipc", not launches, "engines at URLs are not on the learner's GPUs"),
        ("ipc", on_cpu, "it shares a GPU's memory, and the run is on a CPU"),
        ("broadcast", backend == "vllm" and on_cpu, "vLLM takes one only from a GPU"),
    ]
    for method, applies, problem in problems:
        if applies and method == generator.weight_sync_backend:
            raise ConfigError(f"{_SYNC}={method} cannot work, since {problem}; use auto")


def _check_support(config: SkyRLConfig) -> None:
    generator = config.generator
    for name in ("sampling_params", "eval_sampling_params") if generator.backend != "native" else ():
        sampling = getattr(generator, name)
        if sampling.temperature and sampling.top_k < 1 and (sampling.truncates or generator.backend == "vllm"):
            raise ConfigError(
                f"{generator.backend} sends a token's support only under a top-k; set generator.{name}.top_k, "
                "such as to 1024, which top_p will seldom reach"
            )


def _check_vllm_logprobs(config: SkyRLConfig) -> None:
    sampling = config.generator.sampling_params
    if sampling.temperature != 1 and (sampling.top_p < 1 or sampling.top_k > 0):
        raise ConfigError(
            "vLLM gives logprobs either before the temperature or after top-k and top-p, and training needs those "
            "in between; in generator.sampling_params set temperature=1, or leave top_k and top_p unset"
        )


def check_launch(config: SkyRLConfig) -> None:
    """Refuses an engine that this machine would have to start, and lacks. Ray's nodes have their own files."""
    generator, backend = config.generator, config.generator.backend
    if backend == "native" or generator.remote_inference_engine_urls or config.trainer.placement.on_ray:
        return
    if generator.engine_python is None and importlib.util.find_spec(backend) is None:
        raise ConfigError(
            f"{backend} is not installed; install skyrl-train's extra '{backend}', "
            "or set generator.engine_python to the Python of an environment that has it"
        )
    if generator.engine_python is not None and not shutil.which(Path(generator.engine_python).expanduser()):
        raise ConfigError(f"generator.engine_python: '{generator.engine_python}' is not a program")


def check_cuda_compiler() -> None:
    """Warns if SGLang will find no nvcc.

    SGLang compiles some of its GPU kernels as it starts, and this looks in the same places.
    """
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if not (shutil.which("nvcc", path=f"{home or DEFAULT_CUDA_HOME}/bin") or not home and shutil.which("nvcc")):
        logger.warning(
            "SGLang compiles kernels with nvcc, and there is none %s; install the CUDA toolkit, or set CUDA_HOME",
            f"in {home}/bin" if home else f"on PATH or in {DEFAULT_CUDA_HOME}/bin",
        )


def build_native_engine(context: RunContext, learner: Any = None) -> NativeEngine:
    """Builds the engine that runs in this process. It has no weights until the first sync.

    It shares the frozen weights of a LoRA `learner`, if it can.
    """
    engine = NativeEngine(
        context.model.config,
        context.chat.decode,
        kv_tokens=context.kv_tokens,
        device=context.device,
        dtype=context.engine_dtype,
        max_num_seqs=context.config.generator.max_num_seqs,
        end_ids=context.chat.end_ids,
        prefix_sharing=context.config.trainer.prefix_sharing,
        traces=context.traces,
        vision=context.model.vision,
        base=(
            learner.model
            if learner and shares_base(context.config, context.hardware.dtype, context.engine_dtype)
            else None
        ),
    )
    logger.info("the engine runs %s", engine.decoding)
    if learner and context.model.vision is not None and strategy_of(context.config, 1) == "plain":
        context.model.vision.share_weights_of(learner.model)
    if learner and (size := room_for_products(context.config, context.device, context.hardware.dtype, engine.dtype)):
        learner.kept = KeptProducts(learner.model, size)
        engine.keep_products(learner.kept)
    return engine


def room_for_products(
    config: SkyRLConfig, device: torch.device, dtype: torch.dtype, engine_dtype: torch.dtype
) -> float:
    """The bytes in which the engine may keep its products for the learner. Zero if the run cannot use them."""
    takes_turns = in_process(config) and strategy_of(config, 1) == "plain" and not config.trainer.max_staleness
    if not (takes_turns and device.type == "cpu" and dtype == engine_dtype == torch.float32):
        return 0
    if (given := config.trainer.kept_products_gb) is not None:
        return given * 1e9
    return min(KEPT_PRODUCTS_BYTES, psutil.virtual_memory().total / 10)


def shares_base(config: SkyRLConfig, dtype: torch.dtype, engine_dtype: torch.dtype) -> bool:
    """Whether the engine computes with the learner's own frozen weights, and copies only the adapter."""
    whole = in_process(config) and strategy_of(config, 1) == "plain"
    return whole and config.trainer.policy.model.lora.rank > 0 and dtype == engine_dtype


def build_memory_sync(context: RunContext, learner: Any, engine: Any) -> MemorySync:
    check = SyncCheck() if context.config.generator.weight_sync_check else None
    return MemorySync(learner, engine, check, adapter_alone=engine.shares_base)


class Engines:
    """A run's engines in other processes. Making it launches them, and returns at once. The launcher ends them."""

    def __init__(self, context: RunContext, launcher: Launcher) -> None:
        self._context, generator = context, context.config.generator
        self._deadline = time.monotonic() + context.config.trainer.placement.start_timeout
        colocated = launcher.colocated and not generator.remote_inference_engine_urls
        self.method = sync_method(context, colocated)
        # Only ours can sleep on a CPU.
        self._sleeps = colocated and (context.device.type == "cuda" or generator.backend == "native")
        self._servers: list[tuple[str, Ended]] = [
            (engine_url(url), _never) for url in generator.remote_inference_engine_urls
        ]
        self._key = api_key() if self._servers else launcher.key
        launches_here = not self._servers and not context.config.trainer.placement.on_ray
        if launches_here and generator.backend == "sglang" and context.device.type == "cuda":
            check_cuda_compiler()
        for index in range(0 if self._servers else generator.num_inference_engines):
            command = engine_command(context, launcher.key, self.method, self._sleeps, index)
            process = launcher.start_engine(index, command)
            self._servers.append((process.url, process.ended))
        self.limit: int | None = None  # the longest sequence that all take. SGLang's depends on the room that it found.
        self._router: Router | None = None
        self._sync: tuple[Publisher, Path] | None = None

    def engine(self) -> Router:
        """Waits until all the engines are ready, and returns the router over them."""
        if self._router is None:
            replicas = _replicas(self._context, self._servers, self._key)
            run_blocking(self._wait_for(replicas))
            self.limit = min(replica.client.context for replica in replicas)
            if self.limit < self._context.max_sequence_length:
                logger.warning("an engine takes sequences of only %d tokens, so episodes are cut there", self.limit)
            self._router = _router(self._context, replicas, self._sleeps)
        return self._router

    def weight_sync(self, send: Send, folder: Path) -> Publisher:
        """Builds the weight sync to these engines. `folder` is its own: it is emptied now, and removed at the end."""
        context, generator = self._context, self._context.config.generator
        shutil.rmtree(folder, ignore_errors=True)
        tied, bucket_bytes = tied_to(skeleton(context.model.config)) is not None, int(
            generator.weight_sync_bucket_mb * 2**20
        )
        route = Route(
            send,
            self.engine(),
            folder.absolute(),
            dtype_name(context.engine_dtype),
            tied,
            bucket_bytes,
            generator.weight_sync_check and not generator.quantization,
            None if generator.backend == "native" else absolute(context.model.path),
        )
        self._sync = self._publisher(route), folder
        return self._sync[0]

    def check(self) -> None:
        """Raises `EnginesLost` if none answers any more, or over half have ended."""
        endings = [ending for _, ended in self._servers if (ending := ended())]
        if 2 * len(endings) > len(self._servers):
            raise EnginesLost(f"{len(endings)} of {len(self._servers)} engines are gone. {endings[0]}")
        if not self.engine().receivers:
            raise EnginesLost("no engine is left")

    def close(self) -> None:
        if self._sync is not None:
            (publisher, folder), self._sync = self._sync, None
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(TimeoutError):
                run_blocking(asyncio.wait_for(publisher.close(), CLOSE_SECONDS))

    def _publisher(self, route: Route) -> Publisher:
        generator = self._context.config.generator
        ranks = generator.inference_engine_tensor_parallel_size
        match self.method:
            case "adapter":
                return AdapterSync(route)
            case "delta":
                return DeltaSync(route, generator.weight_sync_snapshot_interval)
            case "ipc":
                return IpcSync(route, len(self._servers), ranks)
            case "broadcast":
                backend = "nccl" if self._context.device.type == "cuda" else "gloo"
                backend = "bare_nccl" if generator.backend == "vllm" else backend
                return BroadcastSync(route, backend, ranks, generator.weight_sync_timeout)
            case _:
                return DiskSync(route)

    async def _wait_for(self, replicas: Sequence[Replica]) -> None:
        waiting, remind_at = list(replicas), time.monotonic() + ASK_SECONDS
        while waiting:
            if ended := next(filter(None, (replica.ended() for replica in replicas)), None):
                raise EnginesLost(f"an engine did not start: {ended}")
            if (problem := await _not_ready(client := waiting[0].client)) is None:
                waiting.pop(0)
                continue
            if time.monotonic() > self._deadline:
                raise Error(f"trainer.placement.start_timeout has passed, and the engine at {client.url} {problem}")
            if time.monotonic() > remind_at:
                logger.info("waiting for the engine at %s", client.url)
                remind_at += REMINDER_SECONDS
            await asyncio.sleep(POLL_SECONDS)


def connect(context: RunContext, urls: Sequence[str], key: str | None) -> Router:
    """Builds a router for a process that only samples, from engines that `Engines` has checked."""
    return _router(context, _replicas(context, [(url, _never) for url in urls], key), sleeps=False)


async def _not_ready(client: Client) -> str | None:
    try:
        await asyncio.wait_for(client.check(), ASK_SECONDS)
    except Refusal as error:
        raise ConfigError(f"the engine at {client.url} {error}") from error
    except (EngineFault, TimeoutError) as error:
        return str(error) or "does not answer"
    return None


def _replicas(context: RunContext, servers: Sequence[tuple[str, Ended]], key: str | None) -> list[Replica]:
    generator = context.config.generator
    terms = Terms(
        model=context.model.path,
        context=context.max_sequence_length,
        adapter=sends_adapter(context.config),
        dtype=dtype_name(context.engine_dtype),
        health_timeout=generator.engine_timeout,
        sync_timeout=generator.weight_sync_timeout,
        traces=context.traces,
        route_shape=route_shape(context.model.config) if context.traces.routes else (),
        pictures=context.model.vision.format if context.model.vision else None,
    )
    # Enough to keep an engine's queue filled. Running out of files would look like the death of every engine.
    connections = max(min(2 * generator.max_num_seqs, allow_many_connections() // 2 // max(len(servers), 1)), 1)
    return [Replica(CLIENTS[generator.backend](url, key, terms), ended, connections) for url, ended in servers]


def _router(context: RunContext, replicas: Sequence[Replica], sleeps: bool) -> Router:
    return Router(replicas, context.chat.end_ids, context.config.generator.max_num_seqs, sleeps)


def _never() -> None:
    """The `Ended` of a server that we did not launch: we cannot tell that it has ended."""
