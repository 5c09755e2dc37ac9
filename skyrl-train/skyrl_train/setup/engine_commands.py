"""Writes the command that starts each kind of engine. A key is never among its words, which other users can read."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skyrl_train.config.generator import SyncMethod
from skyrl_train.error import ConfigError
from skyrl_train.inference_engines.native.kv_cache import kv_bytes_per_token
from skyrl_train.inference_engines.remote import vllm_key
from skyrl_train.models.loading import skeleton
from skyrl_train.models.lora import adapted_layers
from skyrl_train.placement.launcher import Command
from skyrl_train.serving import KEY_VARIABLE
from skyrl_train.setup.context import RunContext
from skyrl_train.weight_sync.layout import dtype_name

_OURS = ("host", "port", "api-key", "config", "model", "model-path", "tp-size", "tensor-parallel-size", "dtype")
_VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_NO_HUB_CODE = {"USE_HUB_KERNELS": "0"}  # for the models that an engine runs through transformers
_SGLANG_ON_CPU = {
    "device": "cpu",
    "attention-backend": "torch_native",
    "sampling-backend": "pytorch",
    "disable-overlap-schedule": True,
    "sleep-on-idle": True,  # or it spins on a core that the learner needs
}


def engine_command(context: RunContext, key: str, method: SyncMethod, sleeps: bool, index: int = 0) -> Command:
    backend = context.config.generator.backend
    if backend == "native":
        return _native(context, key)
    return _sglang(context, key, method, sleeps, index) if backend == "sglang" else _vllm(context, key, method, sleeps)


def _native(context: RunContext, key: str) -> Command:
    generator = context.rollout_config.generator
    settings = {
        "trainer.policy.model.path": absolute(context.model.path),
        "trainer.device": context.device.type,
        "trainer.prefix_sharing": None if (way := context.config.trainer.prefix_sharing) == "auto" else way,
        "trainer.vision": context.config.trainer.vision.model_dump(exclude_defaults=True),
        "generator.model_dtype": dtype_name(context.engine_dtype),
        "generator.max_num_seqs": generator.max_num_seqs,
        "generator.kv_cache_tokens": context.kv_tokens if context.hardware.gpu_bytes else generator.kv_cache_tokens,
        "generator.max_sequence_length": generator.max_sequence_length,
        "generator.enable_return_routed_experts": generator.enable_return_routed_experts,
        "generator.chat_template": generator.chat_template and absolute(generator.chat_template),
        "generator.chat_template_kwargs": generator.chat_template_kwargs,
        "generator.chat_template_date": generator.chat_template_date and str(generator.chat_template_date),
    }
    overrides = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items() if value]
    words = ["{python}", "-m", "skyrl_train", "inference", "--host", "{host}", "--port", "{port}", *overrides]
    return Command(words, {KEY_VARIABLE: key})


def _sglang(context: RunContext, key: str, method: SyncMethod, sleeps: bool, index: int) -> Command:
    generator, lora, on_cpu = (
        context.config.generator,
        context.config.trainer.policy.model.lora,
        context.device.type == "cpu",
    )
    of_processor = context.config.trainer.vision.processor_kwargs
    options: dict[str, Any] = {
        "config": "{folder}/key.yaml",
        "model-path": absolute(context.model.weights_path),
        "dtype": dtype_name(context.engine_dtype),
        "tp-size": generator.inference_engine_tensor_parallel_size,
        "mem-fraction-static": context.engine_share,
        "max-running-requests": generator.max_num_seqs,
        "max-total-tokens": context.kv_tokens if on_cpu else generator.kv_cache_tokens,
        "random-seed": (context.config.trainer.seed + index) % 2**31,
        "log-level": "warning",
        "skip-server-warmup": True,  # the first sync would cut into it
        "enable-return-routed-experts": context.traces.routes,
        "mm-process-config": json.dumps({"image": of_processor}) if of_processor else None,
        "enable-memory-saver": sleeps,
        "enable-weights-cpu-backup": sleeps and method == "adapter",
        **({"quantization": "fp8", "load-format": "flash_rl"} if context.samples_in_fp8 else {}),
        **(_SGLANG_ON_CPU if on_cpu else {}),
    }
    if method == "adapter":
        targets = sorted({name.rpartition(".")[2] for name in adapted_layers(skeleton(context.model.config), lora)})
        options |= {"enable-lora": True, "max-lora-rank": lora.rank, "lora-target-modules": targets}
        options |= {"max-loras-per-batch": 2, "lora-backend": "torch_native" if on_cpu else None}
    words = [_python(context), "-m", "sglang.launch_server", *_flags(options, generator.engine_init_kwargs, False)]
    environment = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0", **_NO_HUB_CODE, **(_fixed_segments() if sleeps else {})}
    return Command(words, environment, {"key.yaml": json.dumps({"api-key": key})})


def _vllm(context: RunContext, key: str, method: SyncMethod, sleeps: bool) -> Command:
    generator, rank = context.rollout_config.generator, context.config.trainer.policy.model.lora.rank
    ranks, token_bytes = generator.inference_engine_tensor_parallel_size, kv_bytes_per_token(
        context.model.config, context.engine_dtype
    )
    transfer = {"broadcast": "nccl", "ipc": "ipc"}.get(method)
    raw = generator.sampling_params.temperature == 1 and not context.traces.support
    of_processor = context.config.trainer.vision.processor_kwargs
    options: dict[str, Any] = {
        "dtype": dtype_name(context.engine_dtype),
        "tensor-parallel-size": ranks,
        "gpu-memory-utilization": context.engine_share,
        "max-num-seqs": generator.max_num_seqs,
        "max-model-len": generator.max_sequence_length,
        "kv-cache-memory-bytes": generator.kv_cache_tokens and generator.kv_cache_tokens * token_bytes // ranks,
        "logprobs-mode": "raw_logprobs" if raw else "processed_logprobs",
        "return-sampling-mask": context.traces.support,
        "enable-return-routed-experts": context.traces.routes,
        "mm-processor-kwargs": json.dumps(of_processor) if of_processor else None,
        "generation-config": "vllm",  # not the model's own defaults, such as a repetition penalty
        "enable-prompt-tokens-details": True,
        "disable-uvicorn-access-log": True,
        "middleware": "skyrl_vllm_key.RequireKey",
        "enable-sleep-mode": sleeps,
        "quantization": "fp8_per_channel" if context.samples_in_fp8 else None,
        "weight-transfer-config": transfer and {"backend": transfer},
    }
    environment = {
        "VLLM_API_KEY": key,
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        **_NO_HUB_CODE,
        "PYTHONPATH": os.pathsep.join(filter(None, ["{folder}", os.environ.get("PYTHONPATH")])),
    }
    if method == "adapter":
        options |= {"enable-lora": True, "max-lora-rank": next((n for n in _VLLM_LORA_RANKS if n >= rank), rank)}
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if context.samples_in_fp8:  # the mode in which it quantizes each layer again as its weights arrive
        environment["VLLM_RELOAD_MODE"] = "layerwise"
    if method == "ipc":  # it takes handles only as a pickle, which the key keeps others from sending
        environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    words = [_python(context), "-m", "vllm.entrypoints.cli.main", "serve", absolute(context.model.weights_path)]
    words += _flags(options, generator.engine_init_kwargs, True)
    return Command(words, environment, {"skyrl_vllm_key.py": Path(vllm_key.__file__).read_text()})


def _fixed_segments() -> dict[str, str]:
    """The allocator's settings without expandable segments, which SGLang's memory saver refuses."""
    given = {name: os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")}
    return {
        name: re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", value)
        for name, value in given.items()
        if value
    }


def _flags(options: Mapping[str, Any], users: Mapping[str, Any], negates: bool) -> list[str]:
    """Turns options into command-line flags. The user's options win. `negates`: the server takes `--no-flag`."""
    given = {name.lstrip("-").replace("_", "-"): value for name, value in users.items()}
    if taken := [name for name in given if name in _OURS]:
        raise ConfigError(f"generator.engine_init_kwargs: {taken[0]} follows from other settings, so it cannot be set")
    words = ["--host", "{host}", "--port", "{port}"]
    for name, value in {**options, **given}.items():
        if isinstance(value, bool):
            words += [f"--{name}"] if value else [f"--no-{name}"] if negates and name in given else []
        elif value is not None:
            values = value if isinstance(value, list | tuple) else [value]
            words += [f"--{name}", *(one if isinstance(one, str) else json.dumps(one) for one in values)]
    return words


def _python(context: RunContext) -> str:
    given = context.config.generator.engine_python
    return "{python}" if given is None else absolute(given) if os.sep in given else given


def absolute(path: str) -> str:
    """Makes a local path absolute.

    A name on the hub stays as it is. Links are not resolved, since an environment's Python is one.
    """
    local = Path(path).expanduser()
    return str(local.absolute()) if local.exists() else path
