"""Runs one step through transformers' own model, whose attention alone is replaced by one over the KV cache's slots."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface

from skyrl_gym.pictures import FIRST_PICTURE_ID
from skyrl_train.inference_engines.native.attention import attend_to_prompt
from skyrl_train.inference_engines.native.gpu_attention import SlotTable, decode_attention
from skyrl_train.inference_engines.native.graphs import StepRunner
from skyrl_train.inference_engines.native.kv_cache import KVCache
from skyrl_train.inference_engines.native.model import SamplerModel
from skyrl_train.inference_engines.native.scheduler import Step
from skyrl_train.models.attention import AttentionOptions, of_one_size
from skyrl_train.models.kept_products import KeptProducts
from skyrl_train.models.sight import Shown

PAGED_ATTENTION = "skyrl_paged"


class PagedDecoder:
    def __init__(self, model: SamplerModel, cache: KVCache) -> None:
        self.model, self.cache = model, cache
        self.runner = StepRunner(model.device, replays=not model.records_routes)

    def keep_products(self, kept: KeptProducts) -> None:
        kept.keep_from(self.model.model)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.runner.forget()
        self.model.load(weights)

    def unload(self) -> None:
        self.runner.forget()
        self.model.unload()

    def release(self) -> None:
        self.runner.forget()
        self.cache.release()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.model.weights()

    @torch.no_grad()
    def __call__(self, step: Step) -> Float[Tensor, "decodes vocabulary"]:
        inputs = step.inputs()
        shown = self._place_pictures(step, *inputs[:2])
        return self.runner(functools.partial(self._forward, shown), step, inputs)

    def _forward(self, shown: Shown | None, step: Step, inputs: Tensor, table: SlotTable | None) -> Tensor:
        ids, positions, writes = inputs
        paged = _PagedStep(step, writes, table, self.cache)
        logits = self.model.logits(ids[None], len(step.decodes), shown, position_ids=positions[None], paged=paged)[0][0]
        if self.model.records_routes:
            step.note_routes(self.model.routes[0], self.cache.routes(self.model.routes.shape[2:]))
        return logits

    def _place_pictures(self, step: Step, ids: list[int], positions: list[int]) -> Shown | None:
        """Shifts each span's `positions` by the pictures before it. Returns the step, if it has pictures to show."""
        ends: list[int] = []
        for span in (*step.prefills, *step.decodes):
            own, request = slice(len(ends), len(ends) + len(span.ids)), span.request
            ends += [own.stop] * len(span.ids)
            if request is not None and request.shift is None:
                request.shift = self.model.sight.shift(request.ids)
            if request is not None and request.shift:
                before = request.shift - self.model.sight.shift(span.ids)
                positions[own] = [at + before for at in positions[own]]
        return Shown([ids], torch.tensor([positions]), ends=ends) if max(ids) >= FIRST_PICTURE_ID else None


class _PagedStep:
    """One step's attention. The layers call it in their order, and each gets a cache of the shape that it needs."""

    def __init__(self, step: Step, writes: Tensor, table: SlotTable | None, cache: KVCache) -> None:
        self._table = table
        self._step, self._writes, self._cache, self._slots, self._layer = step, writes, cache, step.slots_used, 0
        self._prompts = [torch.from_numpy(span.slots).to(writes.device) for span in step.prefills]
        self._sizes = [*(len(span.ids) for span in step.prefills), len(step.decodes)]
        self._decodes: dict[tuple[Any, ...], Callable[..., Tensor]] = {}  # by the kind of layer

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Takes and returns tensors of tokens by heads."""
        cache = self._cache.layer(self._layer, (key.shape[1], key.shape[2]), self._slots)
        self._layer += 1
        # Every write comes before any read, so a span may read what another one of this step computes.
        cache.index_copy_(0, self._writes, torch.stack([key, value], 1))
        if (kind := (query.shape[1], cache.shape, options.window, options.softcap)) not in self._decodes:
            self._decodes[kind] = decode_attention(self._step.decodes, self._table, query.shape[1], cache, *kind[2:])
        *of_prompts, of_replies = query.split(self._sizes)
        parts = [
            attend_to_prompt(own, cache, slots, options) for own, slots in zip(of_prompts, self._prompts, strict=True)
        ]
        scaled = of_replies * (options.scale * query.shape[-1] ** 0.5)
        return torch.cat([*parts, self._decodes[kind](scaled, cache, options.sinks)])


def _paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged: Any = None,
    **keywords: Any,
) -> tuple[Float[Tensor, "1 tokens heads dim"], None]:
    if paged is None:
        raise NotImplementedError("it passes no keywords on to its attention")
    options = AttentionOptions.of(query, attention_mask, keywords)
    parts = [part[0].transpose(0, 1) for part in of_one_size(query, key, value)]
    with torch.autocast(query.device.type, enabled=False):
        return paged.attend(*parts, options)[None, ..., : value.shape[-1]].contiguous(), None


AttentionInterface.register(PAGED_ATTENTION, _paged_attention)
