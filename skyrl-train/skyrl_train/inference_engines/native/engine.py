"""The native engine's entry point: it takes async requests, and runs decoding steps to answer them."""

import asyncio
import itertools
import logging
import math
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from skyrl_gym.pictures import PictureToken, picture_spans
from skyrl_gym.rollout import Sample, SamplingParams
from skyrl_train.compute import compute
from skyrl_train.config.trainer import PrefixSharing
from skyrl_train.error import Error
from skyrl_train.inference_engines.native.decoders import choose_decoding
from skyrl_train.inference_engines.native.sampling import Drawn, draw
from skyrl_train.inference_engines.native.scheduler import Detokenize, Request
from skyrl_train.inference_engines.traces import NO_TRACES, Traces
from skyrl_train.models.anatomy import text_config
from skyrl_train.models.kept_products import KeptProducts
from skyrl_train.models.sight import pictures_are_causal
from skyrl_train.models.vision import Vision
from skyrl_train.weight_sync.check import Digests, digests_of

logger = logging.getLogger(__name__)


class NativeEngine:
    """Samples in this process, with continuous batching.

    Requests join and leave between steps. The result depends only on the order and the steps in which they do.

    It has no weights until `update_weights`. With `base`, a LoRA learner's model, those are the adapter's alone.

    With `vision` it takes pictures. If their tokens see each other, it then decodes on the model's own cache.
    """

    def __init__(
        self,
        config: Any,
        detokenize: Detokenize,
        *,
        kv_tokens: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        max_num_seqs: int = 256,
        end_ids: Sequence[int] = (),
        prefix_sharing: PrefixSharing = "auto",
        base: Any = None,
        traces: Traces = NO_TRACES,
        vision: Vision | None = None,
    ) -> None:
        self.traces = traces
        self.computed_tokens, self.end_ids, self.dtype = 0, tuple(end_ids), dtype
        self._vocab_size, self._kv_tokens, self._detokenize = text_config(config).vocab_size, kv_tokens, detokenize
        self.shares_base = base is not None
        self._config, self._max_num_seqs, self._sees, self._has_seen = config, max_num_seqs, vision is not None, False
        self._pages_pictures = False
        keeps_model = self.shares_base or self._sees  # the fused decoder has none
        self.decoding = choose_decoding(config, "flat" if keeps_model and prefix_sharing == "auto" else prefix_sharing)
        self._decoder, self._scheduler = self.decoding.build(
            config, kv_tokens, max_num_seqs, device, dtype, base, traces.routes, vision
        )
        self._kept: KeptProducts | None = None
        self._keys: dict[int, int] = {}  # of the kept products, by slot
        self._version: int | None = None
        self._replies: dict[Request, asyncio.Future[Sample]] = {}
        self._between_steps = asyncio.Lock()
        self._driver: asyncio.Task[None] | None = None

    def keep_products(self, kept: KeptProducts) -> None:
        """Keeps its linear layers' outputs there, for a learner. A `stateful` decoder cannot, and keeps none."""
        if self.decoding.name != "stateful":
            self._kept = kept
            self._decoder.keep_products(kept)

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams, traces: Traces | None = None) -> Sample:
        """Samples a reply, with these `traces` or else the engine's own. It has routes only if those ask for them."""
        self.check(prompt_ids, params)
        return await self._submit(Request(prompt_ids, params, traces or self.traces))

    async def sample_in_parts(
        self, prompt_ids: Sequence[int], params: SamplingParams, on_part: Callable[[Sample], None]
    ) -> Sample:
        """The same as `sample`, and gives `on_part` each token as it is drawn."""
        self.check(prompt_ids, params)
        request, given = Request(prompt_ids, params, self.traces), itertools.count()

        def give() -> None:  # not at once, or an error in `on_part` would fail every request of the step
            asyncio.get_running_loop().call_soon(on_part, request.result(next(given)))

        request.on_token = give
        return await self._submit(request)

    async def score(self, prompt_ids: Sequence[int], reply_ids: Sequence[int], temperature: float) -> list[float]:
        """The logprobs of a given reply. It is decoded beside the other requests, and shares their prefixes."""
        self.check([*prompt_ids, *reply_ids], SamplingParams(max_tokens=1))
        params = SamplingParams(max_tokens=len(reply_ids), temperature=temperature)
        return (await self._submit(Request(prompt_ids, params, forced=reply_ids))).logprobs

    async def stream(self, prompt_ids: Sequence[int], params: SamplingParams) -> AsyncGenerator[tuple[Sample, bool]]:
        """The tokens as they are drawn, and whether they are the last. Closing it aborts the request."""
        self.check(prompt_ids, params)
        reply = self._submit(request := Request(prompt_ids, params))
        news, given, last = asyncio.Event(), 0, False
        request.on_token = news.set
        reply.add_done_callback(lambda _: news.set())
        try:
            while not last:
                await news.wait()
                news.clear()
                if last := reply.done():
                    reply.result()  # raises what went wrong
                part = request.result(given)
                given += len(part.ids)
                yield part, last
        finally:
            reply.cancel()

    @property
    def requests(self) -> int:
        """How many requests are running or waiting."""
        return len(self._replies)

    async def update_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        """Copies in new weights between two steps. A request in flight goes on over its own older KV."""
        async with self._between_steps:
            self._forget()
            await compute(self._load, weights, version)

    async def digests(self) -> Digests:
        """The digests of the weights that it samples with. It has none while it sleeps."""
        async with self._between_steps:
            return await compute(digests_of, self._decoder.weights(), self.dtype)

    async def sleep(self) -> None:
        """Frees the weights, and the KV cache unless a request is using it."""
        async with self._between_steps:
            self._version = None
            self._decoder.unload()
            if not self._scheduler.running:
                self._scheduler.reset()
                self._decoder.release()

    async def reset_prefix_cache(self) -> None:
        async with self._between_steps:
            self._forget()

    def check(self, prompt_ids: Sequence[int], params: SamplingParams) -> None:
        text = prompt_ids
        if self._sees and [*picture_spans(prompt_ids)]:
            if isinstance(prompt_ids[-1], PictureToken):
                raise Error("a prompt cannot end in a picture")
            text = [0 if isinstance(token, PictureToken) else token for token in prompt_ids]
        if not text or min(text) < 0 or max(text) >= self._vocab_size:
            raise Error(f"a prompt needs at least one id, and all from 0 to {self._vocab_size - 1}")
        if len(prompt_ids) + params.max_tokens > self._kv_tokens:
            raise Error(
                f"a prompt of {len(prompt_ids)} tokens and a reply of up to {params.max_tokens} do not fit in a KV "
                f"cache of {self._kv_tokens}; raise generator.kv_cache_tokens"
            )

    def _forget(self) -> None:
        self._scheduler.forget_prefixes()
        if self._kept is not None:
            self._kept.clear()

    def _load(self, weights: Mapping[str, Tensor], version: int) -> None:
        self._version = None  # in case loading fails halfway
        self._decoder.load(weights)
        self._version = version

    def _submit(self, request: Request) -> asyncio.Future[Sample]:
        reply = self._replies[request] = asyncio.get_running_loop().create_future()
        self._scheduler.waiting.append(request)
        self._has_seen |= self._sees and any(picture_spans(request.ids))
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return reply

    async def _drive(self) -> None:
        while self._replies:
            async with self._between_steps:
                try:
                    await self._step()
                except Exception as error:
                    self._scheduler.forget_prefixes()  # some slots were promised and never written
                    for reply in self._replies.values():
                        if not reply.done():
                            reply.set_exception(error)
                self._drop_ended()

    async def _step(self) -> None:
        if (version := self._version) is None:
            raise Error("the engine has no weights; call update_weights first")
        if self._has_seen and self.decoding.name != "stateful" and not self._pages_pictures:
            await self._choose_for_pictures()
        self._drop_ended()
        step = self._scheduler.schedule()
        if not step.requests:
            return
        drawn = await compute(self._run, step)
        self.computed_tokens += step.computed
        for request, (token, logprob, support) in zip(step.requests, drawn, strict=True):
            request.support += [] if support is None else [support]
            request.append(token, logprob, version, self._detokenize)
            if request.stop_reason and not self._replies[request].done():
                self._replies[request].set_result(request.traced_result())

    async def _choose_for_pictures(self) -> None:
        """Changes the decoder if pictures need that. The requests in flight compute their context again."""
        self._pages_pictures = await compute(pictures_are_causal, self._config)
        if self._pages_pictures:
            return
        decoding, old = await compute(choose_decoding, self._config, "forked"), self._scheduler
        self._forget()
        self._kept = None
        self._decoder.release()
        self._decoder, self._scheduler = decoding.around(
            self._decoder.model, self._kv_tokens, self._max_num_seqs, self.dtype
        )
        self._scheduler.waiting.extend([*old.running, *old.waiting])
        self.decoding = decoding
        logger.info("the engine has met a picture, so it now runs transformers' model on its own cache")

    def _run(self, step: Any) -> list[Drawn]:
        requests: list[Request] = step.requests
        params, uniforms = [each.params for each in requests], [each.random.random() for each in requests]
        traced = {at for at, each in enumerate(requests) if each.traces.support}
        forced = {at: each.forced_token for at, each in enumerate(requests) if each.forced_token is not None}
        if self._kept is not None:
            keys = step.keys(self._keys)
            greedy = not any(each.temperature for each in params)  # as in an evaluation, which no learner follows
            self._kept.begin_step([] if greedy else keys)
        drawn = draw(self._decoder(step), step.rows, params, uniforms, traced, forced)
        if not all(math.isfinite(each.logprob) for each in drawn):
            raise Error("the model's logits are not finite; its weights may have diverged")
        return drawn

    def _drop_ended(self) -> None:
        """Frees the requests that are finished, failed or cancelled."""
        for request in [request for request, reply in self._replies.items() if reply.done()]:
            self._scheduler.remove(request)
            del self._replies[request]
