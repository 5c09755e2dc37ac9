"""Chooses the fastest decoder that gives stock transformers' logits for a model, by trying each on the model's twin."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from skyrl_gym.rollout import SamplingParams
from skyrl_train.config.trainer import PrefixSharing
from skyrl_train.inference_engines.native.fused import FusedDecoder
from skyrl_train.inference_engines.native.kv_cache import KVCache, kv_bytes_per_token
from skyrl_train.inference_engines.native.model import SamplerModel
from skyrl_train.inference_engines.native.paged import PAGED_ATTENTION, PagedDecoder
from skyrl_train.inference_engines.native.scheduler import Request, Scheduler
from skyrl_train.inference_engines.native.stateful import Abilities, StateDecoder, StateScheduler
from skyrl_train.models import calls
from skyrl_train.models.anatomy import text_weights
from skyrl_train.models.twin import Twins, probing, twins_of
from skyrl_train.models.vision import Vision

_PROMPT, _OTHER = [*range(10, 22)], [*range(100, 123)]
_FIRST_TURN = _PROMPT + [30, 31, 32]
# For each request: the step at which it comes, its prompt and the reply that it is made to draw. They share prompts,
# join and leave at different lengths, and one goes on from another's reply.
_REQUESTS = [
    (0, _PROMPT, _FIRST_TURN[len(_PROMPT) :]),
    (0, _PROMPT, [40, 41, 42, 43, 44, 45, 46]),
    (0, [5], [6, 7, 8, 9, 10, 11, 12, 13]),
    (1, _OTHER, [50, 51, 52]),
    (5, _FIRST_TURN + [60, 61, 62], [70, 71, 72]),
]


@dataclass(frozen=True)
class Decoding:
    """How the native engine runs a model."""

    name: Literal["fused", "paged", "stateful"]
    abilities: Abilities = Abilities()  # these two are for `stateful`
    attention: str = "eager"
    reason: str = ""  # why it is not paged

    def __str__(self) -> str:
        if self.name != "stateful":
            layers = "our fused layers" if self.name == "fused" else "transformers' layers"
            return f"{layers}, with continuous batching and the prefix cache"
        lacks = {
            "": not self.abilities.decodes,
            ", a batch for each prompt": not self.abilities.joins,
            ", each turn from its start": not self.abilities.resumes,
        }
        how = "without a cache" if lacks[""] else "on its own cache" + "".join(key for key in lacks if lacks[key])
        return f"transformers' model, {how}; not the prefix cache: {self.reason}"

    def build(
        self,
        config: Any,
        kv_tokens: int,
        max_running: int,
        device: torch.device,
        dtype: torch.dtype,
        base: Any = None,
        routes: bool = False,
        vision: Vision | None = None,
    ) -> tuple[Any, Any]:
        """A decoder that has no weights yet, and its scheduler. With `routes`, it gives each request its own."""
        if self.name == "stateful":
            model = SamplerModel(config, self.attention, device, dtype, base, routes, vision)
            return self.around(model, kv_tokens, max_running, dtype)
        cache, scheduler = KVCache(kv_tokens, device, dtype), Scheduler(kv_tokens, max_running)
        if self.name == "fused":
            return FusedDecoder(config, cache, routes), scheduler
        model = SamplerModel(config, PAGED_ATTENTION, device, dtype, base, routes, vision)
        return PagedDecoder(model, cache), scheduler

    def around(self, model: SamplerModel, kv_tokens: int, max_running: int, dtype: torch.dtype) -> tuple[Any, Any]:
        """A stateful decoder and its scheduler, for a model that may have its weights already."""
        calls.use_attention(model.model, self.attention)
        decoder = StateDecoder(model, self.abilities, kv_bytes_per_token(model.model.config, dtype))
        return decoder, StateScheduler(kv_tokens, max_running, decoder)


def choose_decoding(config: Any, limit: PrefixSharing = "auto") -> Decoding:
    return _choose(twins_of(config), limit)


@functools.cache
def _choose(twins: Twins, limit: PrefixSharing) -> Decoding:
    reason = f"trainer.prefix_sharing is {limit}"
    with probing(twins):
        for decoding in _candidates(limit):
            if (fault := twins.fault(functools.partial(_differs, decoding))) is None:
                return replace(decoding, reason=reason)
            reason = fault if decoding.name == "paged" else reason
    return Decoding("stateful", Abilities(False, False, False), reason=reason)


def _candidates(limit: PrefixSharing) -> Iterator[Decoding]:
    if limit == "auto":
        yield Decoding("fused")
    if limit in ("auto", "flat"):
        yield Decoding("paged")
    fewer = [Abilities(), Abilities(resumes=False), Abilities(joins=False), Abilities(resumes=False, joins=False)]
    for abilities in fewer[-1:] if limit == "plain" else fewer:
        yield from (Decoding("stateful", abilities, attention) for attention in ("sdpa", "eager"))


@torch.no_grad()
def _differs(decoding: Decoding, twin: Any) -> str | None:
    if decoding.attention == "sdpa" and not twin._supports_sdpa:
        return "it has no SDPA"
    decoder, scheduler = decoding.build(twin.config, 10**5, 16, torch.device("cpu"), torch.float32)
    decoder.load(text_weights(twin))
    scripts: dict[Request, tuple[list[int], torch.Tensor]] = {}  # all its ids, and the stock logits after each
    for now in range(max(start + len(reply) for start, _, reply in _REQUESTS)):
        for start, prompt, reply in _REQUESTS:
            if start == now:
                scheduler.waiting.append(request := Request(prompt, SamplingParams(max_tokens=len(reply))))
                scripts[request] = prompt + reply, twin(torch.tensor([prompt + reply]), use_cache=False).logits[0]
        logits = decoder(step := scheduler.schedule())
        for request, row in zip(step.requests, step.rows, strict=True):
            ids, stock = scripts[request]
            gap = (logits[row].log_softmax(-1) - stock[len(request.ids) - 1].log_softmax(-1)).abs().max()
            if not gap <= twin.tolerance:
                return f"its logprobs would be off by {gap:.2g}"
            request.append(ids[len(request.ids)], 0.0, 0, lambda ids: "")
            if request.stop_reason:
                scheduler.remove(request)
    return None
