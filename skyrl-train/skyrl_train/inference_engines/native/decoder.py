"""The model's forward pass over one step."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from skyrl_train.inference_engines.native.attention import DecodeAttention, attend_to_prompt
from skyrl_train.inference_engines.native.kv_cache import KVCache
from skyrl_train.inference_engines.native.layer import Copies, Layer, Weights
from skyrl_train.inference_engines.native.prefix_cache import SCRATCH_SLOT
from skyrl_train.inference_engines.native.scheduler import Step


class Decoder:
    def __init__(self, config: Any, cache: KVCache) -> None:
        self._config, self._cache, self._like = config, cache, cache.like
        self._rotary = LlamaRotaryEmbedding(config).to(self._like.device)  # the same in all the supported families
        self._layers: list[Layer] = []
        self._copies: Copies = []

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.unload()  # before the new ones are made, so that there are never two copies
        top = Weights(weights, "", self._like, self._copies)
        self._embedding = top.table("model.embed_tokens")
        self._norm = top.norm("model.norm", self._config.rms_norm_eps)
        self._head = top.linear("lm_head")
        for index in range(self._config.num_hidden_layers):
            own = Weights(weights, f"model.layers.{index}.", self._like, self._copies)
            self._layers.append(Layer(self._config, own))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Read back from the very tensors that it computes with."""
        return (named for read in self._copies for named in read())

    def unload(self) -> None:
        self._copies.clear()
        if self._layers:
            self._layers.clear()
            del self._embedding, self._head

    @torch.inference_mode()
    def __call__(self, step: Step) -> Float[Tensor, "decodes vocabulary"]:
        ids, positions, writes = self._inputs(step)
        hidden = self._embedding[ids].float()
        cos, sin = (part[0, :, None] for part in self._rotary(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2] *= -1
        prompts = [torch.from_numpy(span.slots).to(ids.device) for span in step.prefills]
        sizes = [*(len(span.ids) for span in step.prefills), len(step.decodes)]
        self._cache.reserve(step.slots_used)
        attend_to_replies = DecodeAttention(step.decodes, self._config.num_attention_heads, self._cache.layers[0])

        for layer, cache in zip(self._layers, self._cache.layers, strict=True):
            query, key_value = layer.project(hidden, cos, sin)
            # Every write comes before any read, so a span may read what another one of this step computes.
            cache.index_copy_(0, writes, key_value)
            *prefill_queries, decode_query = query.split(sizes)
            attended = attend_to_replies(decode_query, cache)
            if layer is self._layers[-1]:  # nothing reads the last layer's output for a prompt
                hidden = hidden[-len(step.decodes) :]
            elif prompts:
                parts = [attend_to_prompt(q, cache, slots) for q, slots in zip(prefill_queries, prompts, strict=True)]
                attended = torch.cat([*parts, attended])
            hidden = layer.finish(hidden, attended)
        return self._head(self._norm(hidden).to(self._like.dtype)).float()

    def _inputs(self, step: Step) -> Tensor:
        """Each token's id, its position, and the slot for its KV."""
        ids: list[int] = []
        positions: list[int] = []
        writes: list[int] = []
        for span in (*step.prefills, *step.decodes):
            ids += span.ids
            positions += range(len(span.slots) - len(span.ids), len(span.slots))
            writes += [SCRATCH_SLOT] if span.cached else span.slots[-len(span.ids) :].tolist()
        return torch.tensor([ids, positions, writes], device=self._like.device)
