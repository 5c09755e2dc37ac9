"""Builds Megatron-Core's process groups, and its model from a transformers config."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, model_parallel_cuda_manual_seed
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import nn
from transformers.activations import ACT2FN

from skyrl_train.config.placement import MegatronConfig
from skyrl_train.learners.base import Execution
from skyrl_train.learners.megatron.layers import BalancedRouter, TreeAttention
from skyrl_train.learners.megatron.limits import stage_layers


def open_groups(sizes: MegatronConfig, device: torch.device, timeout: float) -> Any:
    """Divides the default process group into Megatron-Core's groups.

    They are global, so a call with other sizes ends the learners that were made before.

    `timeout` is in seconds, for each collective.
    """
    groups = _divide(dist.group.WORLD, sizes.settled(), math.ceil(timeout / 60))
    if device.type == "cuda":
        model_parallel_cuda_manual_seed(0)  # nothing is drawn, but its layers enter a generator's context
    return groups


@functools.lru_cache(maxsize=1)
def _divide(world: Any, sizes: MegatronConfig, minutes: int) -> Any:
    if parallel_state.model_parallel_is_initialized():
        parallel_state.destroy_model_parallel()
    return parallel_state.initialize_model_parallel(
        **sizes.model_dump(), distributed_timeout_minutes=minutes, create_gloo_process_groups=False
    )


def build_model(stock: Any, sizes: MegatronConfig, groups: Any, execution: Execution, device: torch.device) -> Any:
    """This rank's part of the model whose skeleton is `stock`. Its weights are zero."""
    config, stage, tensor = _configure(stock, sizes, execution, device), groups.pp.rank(), groups.tp.size()
    layers = stage_layers(config.num_layers, groups.pp.size())[stage]
    model = GPTModel(
        config,
        TransformerBlockSubmodules([_layer_spec(stock.model.layers[index]) for index in layers], _norm),
        vocab_size=-(-stock.config.vocab_size // tensor) * tensor,
        max_sequence_length=stock.config.max_position_embeddings,
        pre_process=stage == 0,
        post_process=stage == groups.pp.size() - 1,
        share_embeddings_and_output_weights=stock.lm_head.weight is stock.model.embed_tokens.weight,
        position_embedding_type="none",  # Megatron-Core rotates by the index in the batch; `TreeAttention` by depth
        pg_collection=groups,
    )
    if model.post_process and stock.lm_head.out_features == 1:
        model.output_layer = on_every_tensor_rank(nn.Linear(config.hidden_size, 1))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model.to(device)


def _configure(stock: Any, sizes: MegatronConfig, execution: Execution, device: torch.device) -> Any:
    source, attention = stock.config, stock.model.layers[0].self_attn
    stages = [
        ["decoder"] * len(layers)
        for layers in stage_layers(source.num_hidden_layers, sizes.pipeline_model_parallel_size)
    ]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        **sizes.model_dump(exclude={"expert_model_parallel_size", "expert_tensor_parallel_size"}),
        **(_experts(source, sizes) if source.model_type == "qwen3_moe" else {}),
        **(recompute if execution.gradient_checkpointing else {}),
        num_layers=source.num_hidden_layers,
        hidden_size=source.hidden_size,
        ffn_hidden_size=source.intermediate_size,
        num_attention_heads=source.num_attention_heads,
        num_query_groups=source.num_key_value_heads,
        kv_channels=attention.head_dim,
        softmax_scale=attention.scaling,
        qk_layernorm=hasattr(attention, "q_norm"),
        normalization="RMSNorm",
        layernorm_epsilon=source.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu if source.hidden_act == "silu" else ACT2FN[source.hidden_act],
        add_bias_linear=False,  # one switch for all layers; `_like` sets each
        hidden_dropout=0.0,
        attention_dropout=0.0,
        transformer_impl="local",
        sequence_parallel=sizes.tensor_model_parallel_size > 1,
        pipeline_model_parallel_layout=stages if len(stages) > 1 else None,
        variable_seq_lengths=True,
        cuda_graph_modules=[],  # there are no graphs, and its default for this warns
        calculate_per_token_loss=True,  # so gradients are summed and never averaged: the losses come weighted
        bf16=execution.dtype == torch.bfloat16,
        params_dtype=execution.dtype,
        pipeline_dtype=execution.dtype,
        perform_initialization=False,
        use_cpu_initialization=device.type == "cpu",
    )


def _experts(source: Any, sizes: MegatronConfig) -> dict[str, Any]:
    return {
        "expert_model_parallel_size": sizes.expert_model_parallel_size,
        "expert_tensor_parallel_size": sizes.ranks_per_expert,
        "num_moe_experts": source.num_experts,
        "moe_ffn_hidden_size": source.moe_intermediate_size,
        "moe_router_topk": source.num_experts_per_tok,
        "moe_router_pre_softmax": not source.norm_topk_prob,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",  # its own is by micro-batch, and counts a shared node once
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": False,
    }


def _layer_spec(stock: Any) -> Any:
    head_norm = _norm if hasattr(stock.self_attn, "q_norm") else None
    attention = SelfAttentionSubmodules(
        linear_qkv=_like(stock.self_attn.q_proj, ColumnParallelLinear),
        core_attention=TreeAttention,
        linear_proj=_like(stock.self_attn.o_proj, RowParallelLinear),
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    parts = TransformerLayerSubmodules(
        input_layernorm=_norm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=_norm,
        mlp=_mlp_spec(stock.mlp),
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(TransformerLayer, submodules=parts)


def _mlp_spec(stock: Any) -> Callable[..., nn.Module]:
    if hasattr(stock, "experts"):
        expert = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        experts = functools.partial(SequentialMLP, submodules=expert)
        return functools.partial(MoELayer, submodules=MoESubmodules(experts=experts, router=BalancedRouter))
    dense = MLPSubmodules(
        linear_fc1=_like(stock.gate_proj, ColumnParallelLinear), linear_fc2=_like(stock.down_proj, RowParallelLinear)
    )
    return functools.partial(MLP.as_mlp_submodule, submodules=dense)


def _like(stock: nn.Linear, layer: Any) -> Callable[..., nn.Module]:
    """Builds `layer`, with a bias if `stock` has one."""
    return lambda *sizes, **options: layer(*sizes, **options | {"bias": stock.bias is not None})


def _norm(config: Any, hidden_size: int, eps: float) -> nn.Module:
    """Builds torch's RMSNorm directly. Megatron-Core's wrapper of torch's norm refuses sequence parallelism."""
    return on_every_tensor_rank(nn.RMSNorm(hidden_size, eps, dtype=config.params_dtype))


def on_every_tensor_rank(module: nn.Module) -> nn.Module:
    """Marks a module of which each tensor-parallel rank has all the weights, and sees some of the tokens."""
    for parameter in module.parameters():
        parameter.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]
    return module
