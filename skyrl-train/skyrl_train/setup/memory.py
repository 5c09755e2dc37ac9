"""Estimates a run's memory on each of its devices, and from that the share that an engine can have."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from skyrl_train.config import SkyRLConfig
from skyrl_train.config.placement import Role, is_frozen
from skyrl_train.config.schema import in_process
from skyrl_train.config.trainer import LoraConfig
from skyrl_train.inference_engines.native.kv_cache import kv_bytes_per_token
from skyrl_train.learners.base import Execution
from skyrl_train.models.activations import Activations
from skyrl_train.models.anatomy import attention_heads, blocks
from skyrl_train.models.kept_products import bytes_per_token
from skyrl_train.models.loading import skeleton
from skyrl_train.models.lora import adapter_parameters
from skyrl_train.models.source import ModelSource
from skyrl_train.placement.layout import ClusterLayout
from skyrl_train.setup.context import Models, roles_of
from skyrl_train.setup.engines import room_for_products, shares_base
from skyrl_train.setup.learners import megatron_sizes, strategy_of

RUNTIME_BYTES = 1.0e9  # Python with torch and transformers loaded, or a CUDA context
DECODING_BYTES = 1.5e9  # an engine's logits and activations, on a GPU
NF4_BYTES = 0.5 + 4 / 64  # of a weight: four bits, and a float32 scale for each block of 64
# Of a shared GPU, kept out of an engine's share. It covers the error of these estimates and what the engine takes
# beyond its share: CUDA graphs, and for SGLang its activations too.
RESERVE = {"native": 0.05, "vllm": 0.05, "sglang": 0.12}

type Sizes = dict[str, float]  # bytes, by what they are for


@dataclass(frozen=True)
class Workload:
    """All that a run's memory depends on."""

    command: str
    config: SkyRLConfig
    models: dict[Role, ModelSource]  # without a reference that is only the policy with its adapter off
    device: torch.device
    dtype: torch.dtype
    engine_dtype: torch.dtype
    capacity: float | None  # bytes of one GPU, if known
    longest: int  # tokens of a sequence
    batch: int  # distinct tokens of a step
    sampled: int  # the same, or of an evaluation if that has more
    room: int  # the most tokens that an engine must be able to hold for one sequence
    kv_tokens: int  # of the native engine, if there is room


@dataclass(frozen=True)
class DeviceMemory:
    name: str
    held: Sizes
    sampling: Sizes = field(default_factory=dict)  # these two never come together
    training: Sizes = field(default_factory=dict)

    @property
    def peak(self) -> float:
        return sum(self.held.values()) + max(sum(self.sampling.values()), sum(self.training.values()))


@dataclass
class MemoryPlan:
    devices: list[DeviceMemory]
    engine_share: float  # SGLang's or vLLM's own setting
    kv_tokens: int  # the native engine's
    share_needed: float | None = None  # if generator.gpu_memory_utilization leaves the engine too little


def plan_memory(work: Workload) -> MemoryPlan:
    """Estimates the memory on each of a run's devices. The first device is one of the policy's."""
    config, generator = work.config, work.config.generator
    roles, samples = roles_of(config, work.command), work.command == "rl"
    launches = samples and not generator.remote_inference_engine_urls
    groups, colocated = [(roles, 1)], not config.trainer.max_staleness
    if config.trainer.placement.on_ray:
        layout = ClusterLayout(config, roles, samples=samples)
        groups, colocated = [([*group.roles], group.ranks) for group in layout.groups], layout.colocated
    plan = MemoryPlan([_learners(work, *group) for group in groups], generator.gpu_memory_utilization, work.kv_tokens)
    if samples and in_process(config):
        _add_native(work, plan, plan.devices[0])
    elif launches and work.device.type == "cuda":
        if colocated:
            plan.devices[0].held["engine's runtime"] = RUNTIME_BYTES
            plan.devices[0].sampling["a weight sync's buffers"] = _sync_buffers(work)
        else:
            plan.devices.append(DeviceMemory("each engine's GPU", {"runtime": RUNTIME_BYTES}))
        add = _add_native if generator.backend == "native" else _add_server
        add(work, plan, plan.devices[0 if colocated else -1])
    return plan


def _learners(work: Workload, roles: list[Role], ranks: int) -> DeviceMemory:
    held, passes = {"runtime": RUNTIME_BYTES}, []
    for role in roles:
        if role in work.models or "policy" not in roles:
            held |= _weights(work, role, ranks)
            passes.append(_largest_pass(work, role, ranks))
    name = f"each rank of the {roles[0]}" if work.config.trainer.placement.on_ray else "the run"
    return DeviceMemory(name, held, training=max(passes, key=lambda sizes: sum(sizes.values())))


def _weights(work: Workload, role: Role, ranks: int) -> Sizes:
    trainer, size = work.config.trainer, work.dtype.itemsize
    total, trained = parameters(source := work.models.get(role, work.models["policy"]), _lora(work, role))
    trained = 0 if is_frozen(role) else trained
    if trainer.strategy == "megatron":
        share = _megatron_share(work, role, source.config, total)
        weights, gradients = size * total * share + 4 * trained / ranks, 4 * trained * share
    elif trainer.keys_of(role).fsdp_config.cpu_offload and work.device.type == "cuda":
        return {}
    else:
        weights = (4 * trained + size * (total - trained) - _saved_in_4_bits(work, role, source)) / ranks
        gradients = 4 * trained / ranks
    if is_frozen(role):
        return {"reference" if role == "ref" else role: weights}
    return {f"{role}, with its gradients": weights + gradients, f"{role}'s optimizer": 8 * trained / ranks}


def _saved_in_4_bits(work: Workload, role: Role, source: ModelSource) -> float:
    """bitsandbytes quantizes the linear layers but for the head. It does not reach an MoE's stacked experts."""
    if not source.quantized and (is_frozen(role) or not work.config.trainer.keys_of(role).model.quantization):
        return 0
    layers = [each for block in blocks(_skeleton(source)).values() for each in block.modules()]
    return (work.dtype.itemsize - NF4_BYTES) * sum(
        e.weight.numel() for e in layers if isinstance(e, nn.Linear | Conv1D)
    )


def _megatron_share(work: Workload, role: Role, model: Any, total: int) -> float:
    """The share of the parameters that one rank holds."""
    sizes = megatron_sizes(work.config, role)[1]
    experts = 0
    if model.model_type == "qwen3_moe":
        layers = model.num_hidden_layers - len(model.mlp_only_layers)
        experts = min(total, 3 * layers * model.num_experts * model.hidden_size * model.moe_intermediate_size)
    own = (total - experts) / sizes.tensor_model_parallel_size
    own += experts / (sizes.ranks_per_expert * sizes.expert_model_parallel_size)
    return own / sizes.pipeline_model_parallel_size / total


def _largest_pass(work: Workload, role: Role, ranks: int) -> Sizes:
    trainer, source, lora = work.config.trainer, work.models.get(role, work.models["policy"]), _lora(work, role)
    execution = Execution(trainer.max_tokens_per_micro_batch, work.dtype, trainer.gradient_checkpointing)
    plain, keys, model = strategy_of(work.config, ranks) == "plain", trainer.keys_of(role), _skeleton(source)
    splitters = keys.tensor_parallel_size * keys.sequence_parallel_size
    if trainer.strategy == "megatron":  # a pipeline's first stage holds a micro-batch for each stage, so it saves none
        split = megatron_sizes(work.config, role)[1]
        splitters = split.tensor_model_parallel_size * split.context_parallel_size

    frozen = is_frozen(role) or lora.rank > 0

    def sizes(nodes: int) -> Sizes:
        recomputes, tokens = execution.recomputes(work.device, nodes), -(-nodes // splitters)
        options = {"autocast": plain and not frozen, "split": keys.tensor_parallel_size > 1}
        one = Activations(model, tokens, work.device, work.dtype, lora.rank, recomputes, **options)
        saved = {} if is_frozen(role) else {"activations saved for the backward pass": one.saved()}
        return saved | {"the head's or a layer's work": one.transient()}

    most = min(work.batch, max(work.longest, execution.budget(work.device, work.longest)))
    # A shorter tree takes more if only the longest are recomputed.
    largest = max(sizes(most), sizes(min(most, execution.kept_nodes(work.device))), key=lambda s: sum(s.values()))
    if not plain and trainer.strategy != "megatron":
        layers = [sum(each.numel() for each in block.parameters()) for block in blocks(model).values()]
        outer = parameters(source, LoraConfig())[0] - sum(layers)
        experts = max(map(_expert_parameters, blocks(model).values()), default=0)  # which no plan splits
        gathered = outer + 2 * (experts + (max(layers, default=0) - experts) / keys.tensor_parallel_size)
        largest["layers that FSDP2 has gathered"] = gathered * (work.dtype.itemsize + (0 if frozen else 4))
    return largest


def _expert_parameters(block: nn.Module) -> int:
    return sum(each.numel() for name, each in block.named_parameters() if ".experts." in name)


def _add_native(work: Workload, plan: MemoryPlan, device: DeviceMemory) -> None:
    """Adds the native engine's memory to the plan.

    Unless the user has sized the cache, it shrinks to the room that is left.
    """
    config, model = work.config, work.models["policy"].config
    copied = _policy_parameters(work) + getattr(model, "tie_word_embeddings", False) * _embedding(work)
    if shares_base(config, work.dtype, work.engine_dtype):
        copied = parameters(work.models["policy"], _lora(work, "policy"))[1]
    own = device.held if config.trainer.max_staleness else device.sampling  # an asynchronous run's never sleeps
    own["engine's weights"] = copied * work.engine_dtype.itemsize
    token = kv_bytes_per_token(model, work.engine_dtype)
    if work.device.type == "cpu":  # there it grows with use
        own["engine's KV cache"] = token * min(work.kv_tokens, work.sampled)
        if room := room_for_products(config, work.device, work.dtype, work.engine_dtype):
            kept = work.sampled if config.generator.eval_sampling_params.temperature else work.batch
            needed = kept * bytes_per_token(_skeleton(work.models["policy"]), nn.Linear)
            device.held["products that the engine keeps for the learner"] = min(room, needed)
        return
    device.sampling["engine's work"] = DECODING_BYTES
    if work.capacity is not None and config.trainer.check_memory and config.generator.kv_cache_tokens is None:
        taken = device.peak if own is device.held else sum((device.held | device.sampling).values())
        room = int((work.capacity * (1 - RESERVE["native"]) - taken) / token)
        plan.kv_tokens = min(work.kv_tokens, max(room, work.room))
    own["engine's KV cache"] = token * plan.kv_tokens


def _add_server(work: Workload, plan: MemoryPlan, device: DeviceMemory) -> None:
    """Adds an SGLang or vLLM server's memory to the plan.

    SGLang and vLLM fill their share at their start, before the optimizer has made its moments.
    """
    generator, model, size = work.config.generator, work.models["policy"].config, work.engine_dtype.itemsize
    ranks = generator.inference_engine_tensor_parallel_size
    cache = kv_bytes_per_token(model, work.engine_dtype) * (generator.kv_cache_tokens or work.room)
    least = _policy_parameters(work) * size / ranks + cache / min(
        ranks, *(heads.keys for heads in attention_heads(model)), ranks
    )
    least += DECODING_BYTES if generator.backend == "vllm" else 0
    if work.capacity is None:
        device.sampling["engine, at the least"] = least
        return
    whole = work.capacity  # vLLM's share is of the GPU, and SGLang's of what it finds free
    if generator.backend == "sglang":
        whole -= sum(size for name, size in device.held.items() if not name.endswith("optimizer"))
    reserve = work.capacity * RESERVE[generator.backend] if device is plan.devices[0] else 0
    room = work.capacity - reserve - sum((device.held | device.sampling).values())
    if work.config.trainer.check_memory and device is plan.devices[0]:
        plan.engine_share = min(plan.engine_share, math.floor(100 * room / max(whole, 1)) / 100)
    if generator.gpu_memory_utilization * whole < least <= room:
        plan.share_needed = math.ceil(100 * least / whole) / 100
    if plan.engine_share * whole < least:
        device.sampling["engine, at the least"] = least
    else:
        device.sampling[f"engine, at a share of {plan.engine_share:g}"] = plan.engine_share * whole
    if reserve:
        device.sampling["kept free"] = reserve


def _sync_buffers(work: Workload) -> float:
    """The bytes that a weight sync needs: a bucket, and the largest weight as it is gathered and cast."""
    return _embedding(work) * (4 + work.engine_dtype.itemsize) + work.config.generator.weight_sync_bucket_mb * 2**20


def _embedding(work: Workload) -> int:
    return _skeleton(work.models["policy"]).get_input_embeddings().weight.numel()


def _policy_parameters(work: Workload) -> int:
    return parameters(work.models["policy"], LoraConfig())[0]


def _lora(work: Workload, role: Role) -> LoraConfig:
    return LoraConfig() if is_frozen(role) else work.config.trainer.keys_of(role).model.lora


@functools.lru_cache(maxsize=8)  # fitting a run to its GPUs asks dozens of times
def parameters(source: ModelSource, lora: LoraConfig) -> tuple[int, int]:
    """Counts a model's parameters: all of them, and those that are trained."""
    weights, adapters = _skeleton(source).num_parameters(), adapter_parameters(_skeleton(source), lora)
    return weights + adapters, adapters or weights


@functools.lru_cache(maxsize=4)
def _skeleton(source: ModelSource) -> Any:
    return skeleton(source.config)


def checkpoint_bytes(config: SkyRLConfig, models: Models) -> int:
    """Estimates a checkpoint's size: each trained weight and its two moments, in float32."""
    if config.trainer.strategy == "tinker":
        return 0
    trained = (role for role in models if not is_frozen(role))
    return 12 * sum(parameters(models[role], config.trainer.keys_of(role).model.lora)[1] for role in trained)
