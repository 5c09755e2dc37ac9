"""Runs one step through a Llama layer of our own, whose projections are fused and packed.

It is a shortcut for the models that it is shown to equal. docs/benchmarks.md has what it gains over their own layers.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from skyrl_train.inference_engines.native.attention import Heads, attend_to_prompt
from skyrl_train.inference_engines.native.experts import Hidden, all_experts, each_expert, grouping_works
from skyrl_train.inference_engines.native.fused_weights import Copies, Linear, Weights
from skyrl_train.inference_engines.native.gpu_attention import SlotTable, decode_attention
from skyrl_train.inference_engines.native.graphs import StepRunner
from skyrl_train.inference_engines.native.kv_cache import KVCache
from skyrl_train.inference_engines.native.scheduler import Step
from skyrl_train.kernels.layer import LayerKernels
from skyrl_train.kernels.proof import takes
from skyrl_train.models.attention import AttentionOptions
from skyrl_train.models.kept_products import KeptProducts
from skyrl_train.models.layers import swiglu
from skyrl_train.models.matmul import PackedLinear
from skyrl_train.models.routes import no_routes


class Layer:
    """One decoder layer. The residual stream and the norms are float32, as they are in the learner."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self._dtype = weights.like.dtype
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._attention_norm = weights.norm("input_layernorm", config.rms_norm_eps)
        self._qkv = weights.linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self._head_norms = [
            weights.norm(name, config.rms_norm_eps)
            for name in ("self_attn.q_norm", "self_attn.k_norm")
            if f"{name}.weight" in weights
        ]
        self._out = weights.linear("self_attn.o_proj")
        self._mlp_norm = weights.norm("post_attention_layernorm", config.rms_norm_eps)
        self._mlp: Callable[[Hidden], Hidden]
        if "mlp.gate.weight" in weights:
            self._mlp = _Experts(config, weights)
        else:
            self._mlp = _Mlp(config, weights.linear("mlp.gate_proj", "mlp.up_proj"), weights.linear("mlp.down_proj"))
        self._kept, self._kernels = weights.kept, self._compiled(config, weights.like)

    def _compiled(self, config: Any, like: Tensor) -> LayerKernels | None:
        """The layer as two calls of our CPU kernels, if it is dense and they take its sizes."""
        if not isinstance(mlp := self._mlp, _Mlp) or config.hidden_act != "silu" or len(self._head_norms) == 1:
            return None
        linears: list[Any] = [self._qkv, self._out, mlp.gate_up, mlp.down]
        head_size = sum(self._qkv.widths.values()) // (self._heads + 2 * self._kv_heads)
        rows = [like.new_empty(0, size) for size in (head_size, config.hidden_size, config.intermediate_size)]
        if not (takes(*rows, or_bfloat16=True) and all(each.packed.is_ours for each in linears)):
            return None
        norms = [each.weight for each in (self._attention_norm, self._mlp_norm, *self._head_norms)]
        projections, heads = [each.for_kernels() for each in linears], (self._heads, self._kv_heads)
        return LayerKernels(projections, [*norms, None, None][:4], *heads, config.rms_norm_eps)

    def _kept_rows(self, hidden: Hidden) -> range:
        return range(0) if self._kept is None else self._kept.rows_of_last(len(hidden))

    def project(self, hidden: Hidden, cos: Tensor, sin: Tensor) -> tuple[Heads, Float[Tensor, "tokens 2 kv_heads dim"]]:
        """The rotated queries, and the keys and values to cache. The first half of `sin` is negated."""
        qkv = (
            self._kernels.project(hidden, cos, sin, self._kept_rows(hidden))
            if self._kernels
            else self._heads_of(hidden, cos, sin)
        )
        return qkv[:, : self._heads], qkv[:, self._heads :].unflatten(1, (2, -1))

    def _heads_of(self, hidden: Hidden, cos: Tensor, sin: Tensor) -> Heads:
        qkv = self._qkv(self._attention_norm(hidden).to(self._dtype))
        qkv = qkv.view(len(hidden), self._heads + 2 * self._kv_heads, -1)
        rotating = qkv[:, : -self._kv_heads]
        for norm, part in zip(self._head_norms, rotating.split([self._heads, self._kv_heads], dim=1), strict=False):
            part.copy_(norm(part))
        rotating.copy_(torch.addcmul(rotating * cos, rotating.roll(qkv.shape[-1] // 2, -1), sin))
        return qkv

    @property
    def routes(self) -> Tensor | None:
        """The experts of the tokens that it last finished, if it has any."""
        return self._mlp.routes if isinstance(self._mlp, _Experts) else None

    def finish(self, hidden: Hidden, attended: Heads) -> Hidden:
        if self._kernels is not None:
            self._kernels.finish_(hidden, attended, self._kept_rows(hidden))
            return hidden
        hidden += self._out(attended.flatten(1))
        hidden += self._mlp(self._mlp_norm(hidden).to(self._dtype))
        return hidden


class _Mlp:
    def __init__(self, config: Any, gate_up: Linear | PackedLinear, down: Linear | PackedLinear) -> None:
        activation, self.gate_up, self.down = ACT2FN[config.hidden_act].forward, gate_up, down
        self._gated = swiglu if config.hidden_act == "silu" else lambda gate, up: activation(gate).mul_(up)

    def __call__(self, x: Hidden) -> Hidden:
        return self.down(self._gated(*self.gate_up(x).chunk(2, dim=-1)))


class _Experts:
    def __init__(self, config: Any, weights: Weights) -> None:
        self._top_k, self._normalise = config.num_experts_per_tok, config.norm_topk_prob
        self._router = weights.linear("mlp.gate")
        self.routes = torch.empty(0)  # of the last call
        self._run: Callable[[Hidden, Tensor, Tensor], Hidden]
        if grouping_works(weights.like.device, weights.like.dtype, *weights.shape("mlp.experts.down_proj")[1:]):
            gate_up, down = weights.stack("mlp.experts.gate_up_proj"), weights.stack("mlp.experts.down_proj")
            self._run = functools.partial(all_experts, gate_up, down, ACT2FN[config.hidden_act])
        else:
            experts = [_Mlp(config, *layers) for layers in weights.experts("mlp.experts")]
            self._run = functools.partial(each_expert, experts)

    def __call__(self, x: Hidden) -> Hidden:
        shares, routes = self._router(x).float().softmax(-1).topk(self._top_k)
        self.routes = routes
        if self._normalise:
            shares /= shares.sum(-1, keepdim=True)
        return self._run(x, routes, shares)


class FusedDecoder:
    def __init__(self, config: Any, cache: KVCache, records_routes: bool = False) -> None:
        self._records_routes = records_routes
        self._config, self.cache, self._like = config, cache, cache.like
        self._rotary = LlamaRotaryEmbedding(config).to(self._like.device)
        self._layers: list[Layer] = []
        self._copies: Copies = []
        self._kept: KeptProducts | None = None
        self.runner = StepRunner(self._like.device, replays=not records_routes)

    def keep_products(self, kept: KeptProducts) -> None:
        """Call it before `load`."""
        self._kept = kept

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.unload()  # before the new ones are made, so that there are never two copies
        top = Weights(weights, "", self._like, self._copies)
        self._embedding = top.table("model.embed_tokens")
        self._norm = top.norm("model.norm", self._config.rms_norm_eps)
        self._head = top.linear("lm_head")
        for index in range(self._config.num_hidden_layers):
            own = Weights(weights, f"model.layers.{index}.", self._like, self._copies, self._kept)
            self._layers.append(Layer(self._config, own))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The loaded weights by name, read back from the very tensors that it computes with."""
        return (named for read in self._copies for named in read())

    def release(self) -> None:
        self.runner.forget()
        self.cache.release()

    def unload(self) -> None:
        self.runner.forget()
        self._copies.clear()
        if self._layers:
            self._layers.clear()
            del self._embedding, self._head

    @torch.inference_mode()
    def __call__(self, step: Step) -> Float[Tensor, "decodes vocabulary"]:
        return self.runner(self._forward, step, step.inputs())

    def _forward(self, step: Step, inputs: Tensor, table: SlotTable | None) -> Tensor:
        ids, positions, writes = inputs
        hidden = self._embedding[ids].float()
        cos, sin = (part[0, :, None] for part in self._rotary(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2] *= -1
        prompts = [torch.from_numpy(span.slots).to(ids.device) for span in step.prefills]
        sizes = [*(len(span.ids) for span in step.prefills), len(step.decodes)]
        heads, slots_used = (self._config.num_key_value_heads, cos.shape[-1]), step.slots_used
        caches = [self.cache.layer(index, heads, slots_used) for index in range(len(self._layers))]
        attend_to_replies = decode_attention(step.decodes, table, self._config.num_attention_heads, caches[0])
        plain = AttentionOptions(heads[1] ** -0.5)

        for layer, cache in zip(self._layers, caches, strict=True):
            query, key_value = layer.project(hidden, cos, sin)
            # Every write comes before any read, so a span may read what another one of this step computes.
            cache.index_copy_(0, writes, key_value.to(cache.dtype))
            *prefill_queries, decode_query = query.split(sizes)
            attended = attend_to_replies(decode_query, cache)
            if layer is self._layers[-1]:  # nothing reads the last layer's output for a prompt
                hidden = hidden[-len(step.decodes) :]
            elif prompts:
                parts = [attend_to_prompt(q, cache, at, plain) for q, at in zip(prefill_queries, prompts, strict=True)]
                attended = torch.cat([*parts, attended])
            hidden = layer.finish(hidden, attended)
        if self._records_routes:
            routes = no_routes(self._config, ids)
            for index, layer in enumerate(self._layers):
                if (own := layer.routes) is not None:
                    routes[-len(own) :, index] = own
            step.note_routes(routes.cpu().numpy(), self.cache.routes(routes.shape[1:]))
        return self._head(self._norm(hidden).to(self._like.dtype)).float()
