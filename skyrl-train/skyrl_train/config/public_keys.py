"""The keys of public SkyRL that are not ours: each is translated, passed over with a notice, or refused."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from skyrl_train.config.trees import leaves, merge, nest
from skyrl_train.error import ConfigError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    keys: str  # a regular expression
    says: str
    values: tuple[Any, ...] | None = None  # the rule holds for these alone
    becomes: str | None = None  # our key; None: there is none
    value: Any = ...  # for our key; by default the one given
    refuses: bool = False
    matching: str = ".*"  # a regular expression that the value must fit


_MODELS = r"trainer\.(policy|ref|critic)"
_CORRECTION = "trainer.algorithm.off_policy_correction"
_RENAMED = "that is its name here"
_MEGATRON = rf"{_MODELS}\.megatron_config"
_OVERLONG = "trainer.algorithm.overlong_buffer"


def _only(keys: str, values: tuple[Any, ...], says: str) -> tuple[Rule, Rule]:
    """The rules for a key that changes the mathematics, of which only these values are what happens here."""
    return Rule(keys, says, values), Rule(keys, says, refuses=True)


# The first rule that fits decides.
RULES = (
    Rule(r"trainer\.ckpt_path", "checkpoints are copied there", becomes="trainer.remote_ckpt_path", matching=r"\w+://"),
    Rule(r"trainer\.ckpt_path", "checkpoints go under checkpoints/ there", becomes="trainer.output_dir"),
    Rule(r"trainer\.resume_mode", "null is spelt none", (None,), "trainer.resume_mode", "none"),
    Rule(r"trainer\.strategy", "there is only FSDP2", ("fsdp",), "trainer.strategy", "fsdp2"),
    Rule(r"trainer\.placement\.colocate_policy_ref", "the reference shares the policy's ranks unless it is given some"),
    Rule(rf"{_MODELS}\.fsdp_config\.(reshard_after_forward|fsdp_size)", "each layer is sharded over all its ranks"),
    Rule(r"trainer\.ref\.(optimizer_config|model\.lora)\..*", "the reference is never trained", refuses=True),
    Rule(
        r"trainer\.(micro_(train|forward)_batch_size_per_gpu|use_sample_packing|flash_attn"
        r"|remove_microbatch_padding|max_tokens_per_microbatch)",
        "micro-batches are prefix trees of up to trainer.max_tokens_per_micro_batch tokens",
    ),
    Rule(r"trainer\.critic_mini_batch_size", "the critic takes the policy's mini-batches"),
    Rule(r"trainer\.fully_async\.max_staleness_steps", "there is one loop", becomes="trainer.max_staleness"),
    Rule(
        r"trainer\.algorithm\.dynamic_sampling\.type",
        "it trains on copies of groups; use filter, which samples new ones",
        ("replace",),
        refuses=True,
    ),
    Rule(rf"{_MODELS}\.optimizer_config\.scheduler", "num_warmup_steps gives the warm-up", ("constant_with_warmup",)),
    Rule(rf"{_MODELS}\.model\.lora\.target_modules", "that is the default", ("all-linear",)),
    Rule(r"trainer\.algorithm\.use_tis", "a synchronous run has no correction by default", (False,)),
    Rule(
        r"trainer\.algorithm\.use_tis",
        "it is one of several corrections",
        (True,),
        f"{_CORRECTION}.tis_ratio_type",
        "token",
    ),
    Rule(r"trainer\.algorithm\.tis_imp_ratio_cap", "-1 stands for unset", (-1,)),
    Rule(
        r"trainer\.algorithm\.tis_imp_ratio_cap",
        "it caps a token's ratio",
        becomes=f"{_CORRECTION}.token_tis_ratio_clip_high",
    ),
    Rule(r"trainer\.dump_eval_results", "every evaluation is dumped"),
    Rule(r"environment\.skyrl_gym\.max_env_workers", "each episode has a thread of its own; see generator.env_workers"),
    Rule(r"generator\.run_engines_locally", "engines are launched unless remote_inference_engine_urls names some"),
    Rule(r"generator\.remote_urls", _RENAMED, becomes="generator.remote_inference_engine_urls"),
    Rule(r"generator\.num_engines", _RENAMED, becomes="generator.num_inference_engines"),
    Rule(r"generator\.tensor_parallel_size", _RENAMED, becomes="generator.inference_engine_tensor_parallel_size"),
    Rule(
        r"generator\.weight_sync_backend",
        "the devices decide between NCCL, gloo and CUDA IPC",
        ("nccl", "gloo"),
        "generator.weight_sync_backend",
        "auto",
    ),
    Rule(
        r"generator\.(async_engine|batched|enable_prefix_caching)", "every engine batches requests and caches prefixes"
    ),
    Rule(r"generator\.enforce_eager", "the engine's own options go in generator.engine_init_kwargs"),
    Rule(
        r"generator\.engine_init_kwargs\.max_model_len", "it bounds an episode", becomes="generator.max_sequence_length"
    ),
    Rule(r"generator\.(eval_)?sampling_params\.logprobs", "every sampled token's logprob is kept"),
    Rule(r"generator\.chat_template\.source", "generator.chat_template is a file"),
    *(
        Rule(r"generator\.chat_template\.name_or_path", "the model's own template serves", (name,), key, strips)
        for key in ("generator.retokenize_chat_history",)
        for name, strips in (("qwen3_with_thinking", False), ("qwen3_without_thinking", True))
    ),
    Rule(r"generator\.chat_template\.name_or_path", "it is a file", becomes="generator.chat_template"),
    Rule(r"trainer\.algorithm\.overlong_buffer_len", _RENAMED, becomes=f"{_OVERLONG}.len"),
    Rule(r"trainer\.algorithm\.overlong_buffer_penalty_factor", _RENAMED, becomes=f"{_OVERLONG}.penalty_factor"),
    Rule(
        rf"{_MEGATRON}\.moe_enable_routing_replay",
        "one key has the engines send their routes, and any learner replay them",
        (True,),
        "generator.enable_return_routed_experts",
    ),
    Rule(rf"{_MEGATRON}\.moe_enable_routing_replay", "generator.enable_return_routed_experts decides"),
    Rule(r"trainer\.bf16", "it is the compute type", (False,), "trainer.dtype", "float32"),
    Rule(r"trainer\.strategy", "FSDP2 shards as ZeRO does", ("deepspeed",), "trainer.strategy", "fsdp2"),
    # These only tune speed, memory or logging.
    Rule(r"trainer\.bf16", "a GPU that has bfloat16 uses it"),
    Rule(r"trainer\.log_path", "the logs of ranks and engines go under logs/ in the run folder"),
    Rule(
        r"trainer\.(dump_\w+|(log|print)_example\w*|num_logger_\w+|tags)",
        "samples.jsonl has episodes of every step, and metrics.jsonl its metrics",
    ),
    Rule(
        rf"{_MODELS}\.(record_memory|(megatron_config\.)?torch_profiler_config\..*)|trainer\.enable_ray_gpu_monitor"
        r"|generator\.enable_ray_prometheus_stats",
        "every step logs its timings and its peak memory",
    ),
    Rule(
        r"trainer\.(gradient_checkpointing_use_reentrant|sequence_parallel_backend|disable_fast_tokenizer"
        r"|logprobs_chunk_size|algorithm\.value_head_prefix)"
        rf"|{_MODELS}\.(use_torch_compile|optimizer_config\.offload_after_step|fsdp_config\.wrap_policy(\..*)?"
        r"|deepspeed_config\.zero_optimization\..*)",
        "the learner chooses its own kernels and layout",
    ),
    Rule(
        rf"{_MEGATRON}\.(ddp_config\..*|empty_cuda_cache|dist_ckpt_\w+|moe_(grouped_gemm|token_dispatcher_type)"
        r"|optimizer_config_kwargs(\.(\w*(offload|overlap)\w*|use_(precision_aware|distributed)_optimizer|pin_cpu_\w+))?"
        r"|transformer_config_kwargs(\.(recompute_\w+|\w+_fusion|\w*overlap\w*|attention_backend|sequence_parallel"
        r"|num_layers_in_\w+_pipeline_stage|moe_(grouped_gemm|token_dispatcher_type|enable_deepep)))?)",
        "the Megatron learner chooses its own kernels and keeps its optimizer on the device",
    ),
    Rule(rf"{_MODELS}\.model\.lora\.(lora_sync_path|max_(cpu_)?loras)", "the weight sync carries the adapter"),
    Rule(r"trainer\.fully_async\.num_parallel_generation_workers", "trainer.max_staleness bounds the groups in flight"),
    Rule(
        r"generator\.(enable_http_endpoint|http_endpoint_(host|port)|served_model_name)",
        "a run opens no chat endpoint. A generator is given the engine, and `skyrl-agent` serves a program its model",
    ),
    Rule(
        r"generator\.(max_num_batched_tokens|enable_chunked_prefill|vllm_v1_disable_multiproc|fully_sharded_loras"
        r"|distributed_executor_backend|(inference_engine_)?(pipeline|data|expert)_parallel_size)",
        "the engine's own options go in generator.engine_init_kwargs",
    ),
    Rule(
        r"generator\.(weight_transfer_threshold_cuda_ipc_GB|override_existing_update_group)",
        "generator.weight_sync_bucket_mb sizes a sync",
    ),
    # These change the mathematics.
    *_only(rf"{_MODELS}\.model\.lora\.init_method", ("kaiming",), "A starts Kaiming-uniform and B at zero, as in peft"),
    *_only(rf"{_MODELS}\.model\.lora\.dropout", (0,), "adapters have no dropout, which would change the logprobs"),
    *_only(rf"{_MODELS}\.model\.lora\.exclude_modules", (None, []), "lora.target_modules names the layers to adapt"),
    *_only(rf"{_MEGATRON}\.lora_config\.lora_type", ("lora",), "there is one kind of adapter"),
    Rule(
        rf"{_MEGATRON}\.optimizer_config_kwargs\..*",
        "the optimizer is AdamW in float32, with the keys of optimizer_config",
        refuses=True,
    ),
    *_only(r"trainer\.update_ref_every_epoch", (False,), "the reference stays as it began"),
    *_only(r"trainer\.algorithm\.zero_variance_filter", (False,), "dynamic_sampling.type=filter drops such groups"),
    *_only(r"(trainer|generator)\.rope_(scaling(\..*)?|theta)", (None, {}), "the model's config.json sets its RoPE"),
    *_only(r"generator\.(eval_)?sampling_params\.repetition_penalty", (1,), "replies are drawn with no penalty"),
    *_only(r"generator\.(eval_)?sampling_params\.min_p", (0,), "only top_p and top_k narrow the draw"),
    *_only(
        r"generator\.append_eos_token_after_stop_str_in_multi_turn",
        (True,),
        "a message always ends as its template says; use_conversation_multi_turn=false goes on without an end",
    ),
)


def translate(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a layer from public SkyRL's keys to ours. Where it has a key under both names, ours wins."""
    translated: dict[str, Any] = {}
    ours: dict[str, Any] = {}
    passed_over = defaultdict(list)
    for path, value in leaves(layer):
        given = ".".join(map(str, path))
        if path[:2] == ("generator", "inference_engine") and path[2:]:
            path = ("generator", *path[2:])
        rule = _rule_for(".".join(map(str, path)), value)
        if rule is None:
            merge(ours, nest(path, value))
        elif rule.refuses:
            raise ConfigError(f"{given}={value} cannot be used: {rule.says}")
        elif rule.becomes is None:
            passed_over[rule.says].append(given)
        else:
            value = value if rule.value is ... else rule.value
            shown = re.sub(r"://[^/@\s]+@", "://", str(value))
            logger.warning("%s is read as %s=%s: %s", given, rule.becomes, shown, rule.says)
            merge(translated, nest(rule.becomes.split("."), value))
    for reason, keys in passed_over.items():
        logger.warning("passing over %s: %s", ", ".join(keys), reason)
    merge(translated, ours)
    return translated


def _rule_for(key: str, value: Any) -> Rule | None:
    fitting = (rule for rule in RULES if re.fullmatch(rule.keys, key) and re.match(rule.matching, str(value)))
    return next((rule for rule in fitting if rule.values is None or value in rule.values), None)
